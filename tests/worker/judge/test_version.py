"""The same values get the same verdicts for as long as `JUDGE_VERSION` stays.

If a stored verdict changes on purpose, raise that version, and store the new judge's verdicts:

    PYTHONPATH=tests python tests/worker/judge/test_version.py
"""

import itertools
from pathlib import Path

import pytest

import spoiling
from judging_support import verdicts
from torchrepro.shared.messages.outcomes import JUDGE_VERSION

STORED = Path(__file__).with_name(f"verdicts-of-judge-{JUDGE_VERSION}.txt")
KERNELS = {
    "operators": ("exp", "gelu", "mm", "_softmax", "native_layer_norm", "convolution", "cumsum"),
    **dict.fromkeys(("step", "composite", "graph", "trial", "meeting"), ("mm",)),
}
FIRST_ERRORS = {"float32": 1e-7, "bfloat16": 1e-3}
MARGIN = 1.15
"""Processors round differently, so no stored error lies so near to another verdict."""


def verdict(subject, kernel, dtype, change, size):
    spoil = spoiling.scaled(1 + size) if change == "scaled" else spoiling.noisy(size)
    return verdicts(kernel, dtype, spoil, [subject])[subject]


def edges(*row):
    """The errors on both sides of each change of verdict, up to the first that is wrong."""
    last = None
    for size in (float(f"{FIRST_ERRORS[row[2]] * 1.5**rung:.2g}") for rung in itertools.count()):
        word, *others = (verdict(*row, size * each) for each in (1, MARGIN, 1 / MARGIN))
        if others == [word, word]:
            if last and last[1] != word:
                yield from (last, (size, word))
            if word == "wrong":
                return
            last = (size, word)


@pytest.mark.skipif(not spoiling.CAN_SPOIL, reason="spoiling needs torch 2.9")
def test_no_verdict_changes_unless_the_judges_version_rises():
    stored = [line.split() for line in STORED.read_text().splitlines()]
    assert {each[-1] for each in stored} > {"right", "wrong"}
    now = [[*row, size, verdict(*row, float(size))] for *row, size, _ in stored]
    assert now == stored, __doc__


if __name__ == "__main__":
    with STORED.open("x") as file:  # What a version once stored is never written again.
        for subject, kernels in KERNELS.items():
            for row in itertools.product([subject], kernels, FIRST_ERRORS, ("scaled", "noisy")):
                for edge in dict.fromkeys(edges(*row)):
                    print(*row, *edge, file=file)
