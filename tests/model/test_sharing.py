from dataclasses import replace

import pytest

from support import cell, run
from torchrepro.model.cells.modes import MODES
from torchrepro.model.cells.records import Expected
from torchrepro.model.running import sharing
from torchrepro.model.summaries import comparison
from torchrepro.shared.messages.case_info import ControlInfo, VariantInfo
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.messages.progress import Timing

PLAIN = VariantInfo("plain")
MEASURED = VariantInfo(control=ControlInfo("plain", 3, "first"))


def may_share(variant=PLAIN, mode="cuda-native", code="", known=()):
    return sharing.may_share(variant, MODES[mode], code, known)


def test_healthy_and_known_wrong_cells_share():
    assert may_share()
    assert may_share(variant=replace(PLAIN, compiled=True))
    assert may_share(known={Outcome.WRONG})
    assert may_share(known={Outcome.ERROR})


@pytest.mark.parametrize(
    "given",
    [
        {"variant": replace(PLAIN, fresh=True)},
        {"variant": replace(PLAIN, faults_gpu=True), "mode": "cpu-native"},
        {"variant": replace(PLAIN, heavy=True)},
        {"variant": MEASURED},
        {"variant": replace(PLAIN, isolate=True)},
        {"code": "make.cap_memory(1 << 20)"},
        {"code": "with torch.backends.cudnn.flags(benchmark=True):"},
        {"mode": "cuda-compile"},
        {"known": {Outcome.WRONG, Outcome.CRASH}},
        {"known": {Outcome.ERROR}, "mode": "cpu-native"},
        {"known": {None}},
    ],
)
def test_these_keep_a_process_each(given):
    assert not may_share(**given)


@pytest.mark.parametrize(
    ("outcome", "expected", "known", "is_surprise"),
    [
        ("pass", None, (), False),
        ("skip", None, (), False),
        ("wrong", Expected.KNOWN, {Outcome.WRONG}, False),
        ("wrong", Expected.CHANGED, {Outcome.WRONG}, True),
        ("wrong", None, (), True),
        ("error", Expected.KNOWN, (), True),
        ("pass", None, {Outcome.WRONG}, True),
        ("inconclusive", None, (), True),
    ],
)
def test_what_is_a_surprise(outcome, expected, known, is_surprise):
    assert sharing.is_surprise(cell(outcome=outcome, expected=expected), known) is is_surprise


@pytest.mark.parametrize(("signature", "differs"), [("y off by 1e1", False), ("y has NaN", True)])
def test_two_failures_disagree_unless_only_their_sizes_differ(signature, differs):
    alone = cell(outcome="wrong", signature="y off by 1e0")
    found = sharing.confirmed(cell(outcome="wrong", signature=signature, shared=True), alone)
    assert (found.signature, bool(found.when_shared)) == (alone.signature, differs)
    assert not found.is_in_doubt


@pytest.mark.parametrize(("old", "new"), [(False, False), (False, True), (True, True)])
def test_first_steps_are_compared_only_between_processes_of_their_own(old, new):
    runs = [
        run(cell(timing=Timing(0.01, first_s, (0.01,) * 5), shared=shared))
        for first_s, shared in ((0.1, old), (60, new))
    ]
    changes = comparison.compare(*runs).of(comparison.ChangeKind.FIRST_STEP)
    assert bool(changes) is not (old or new)
