"""Failing calls with one cause become one finding, and those with two stay two."""

from dataclasses import replace
from pathlib import Path

import pytest

from torchrepro.calls import Call, Layout
from torchrepro.features.fuzz import grouping
from torchrepro.features.fuzz.plans import Finding
from torchrepro.judgements import Judgement
from torchrepro.protocol import LAYOUT_CAUSE, Outcome
from torchrepro.worker.fuzz import causes, trials

LAYOUT, PLAIN = f"cpu batch_norm{LAYOUT_CAUSE}its data", "cpu batch_norm: wrong"


def call_of(operator, **tensors):
    arguments = {name: {"tensor": name} for name in tensors}
    return Call(operator, "cpu", tensors, arguments, positional=1)


def cause(sliced, outcome=Outcome.WRONG):
    """Of a kernel that fails unless all of its tensors are dense."""
    shapes = {"input": (4, 4), "other": (4, 4), "weight": (4,), "bias": (4,), "out": (4, 4)}
    tensors = {name: Layout(shape, ()).dense() for name, shape in shapes.items()}
    wide = tuple(2 * each for each in tensors[sliced].strides)
    tensors[sliced] = replace(tensors[sliced], strides=wide)

    def judge(call):
        is_dense = all(each.is_dense for each in call.tensors.values())
        return Judgement(Outcome.PASS if is_dense else outcome)

    return causes.of(call_of("torch.example", **tensors), Judgement(outcome), judge)


def test_tensors_of_one_role_share_a_cause_whether_they_crash_or_not():
    assert cause("input") == cause("other") == cause("input", Outcome.CRASH)
    assert cause("weight") == cause("bias")
    assert len({cause("input"), cause("weight"), cause("out")}) == 3


@pytest.mark.parametrize(
    ("earlier", "lead", "advisories"),
    [
        ((PLAIN, "one"), (PLAIN, None), ["one"]),
        ((PLAIN, "one"), (LAYOUT, "one"), ["one"]),
        ((LAYOUT, None), (LAYOUT, "one"), ["one"]),
        ((PLAIN, None), (PLAIN, "one"), None),
        ((LAYOUT, "one"), (LAYOUT, "two"), None),
        ((LAYOUT, None), (PLAIN, None), None),
    ],
)
def test_which_leads_an_earlier_finding_stands_for(earlier, lead, advisories):
    finding = Finding("batch_norm", "", Outcome.WRONG, "", "cpu-onednn", earlier[0], Path())
    found = grouping.absorbed([replace(finding, advisory=earlier[1])], lead)
    assert (found and [each.advisory for each in found]) == advisories


def test_the_correlation_of_one_repeated_value_is_no_finding():
    call = call_of("torch.corrcoef", input=Layout((32,), (0,), dtype="complex128"))
    assert not any(trials.judge(call, seed).outcome.failed for seed in range(20))
