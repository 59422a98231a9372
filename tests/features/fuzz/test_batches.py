"""A sound batch is tried with no rows and with very many, and such faults become cases."""

from dataclasses import replace

import pytest
import torch

from torchrepro.model.cells.modes import MODES
from torchrepro.services import call_files
from torchrepro.services.execution.runner import Job
from torchrepro.shared.calls.description import Call, Layout
from torchrepro.shared.calls.judgements import FINITE_DIFFERENCES, Investigation, Judgement
from torchrepro.shared.codec import decode
from torchrepro.shared.messages.fuzzing import RoundTask
from torchrepro.shared.messages.outcomes import Fault, FaultKind, Outcome
from torchrepro.worker.fuzz import batches, metamorphic, trials
from torchrepro.worker.fuzz.round_stats import RoundStats
from torchrepro.worker.ops import functions, reducing

DOUBLE = """\
def double(x):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda _, x: 2 * x)
        backward = staticmethod(lambda _, dy: {slope} * dy)

    return {result}
"""


def example_call(monkeypatch, function, layout):
    monkeypatch.setattr(torch, "example", function, raising=False)
    functions.resolve.cache_clear()
    return Call("torch.example", layout.device, {"x": layout}, {"x": {"tensor": "x"}}, positional=1)


def failing_shapes(monkeypatch, function, device):
    """Of the calls that start from a batch of four rows."""
    call = example_call(monkeypatch, function, Layout((4, 3), (3, 1), device=device))
    suspects = []
    for seed in range(16):
        stats = RoundStats(RoundTask("", "example", str(seed), ()), lambda _: None)
        stats.begins_a_step()
        batches.check(stats, call, stats.run(call))
        suspects += stats.done.suspects
    return {decode(Call, each.call).tensors["x"].shape for each in suspects}


def outcome_of_its_case(runner, folder, call, fault):
    found = Investigation(call, Judgement(Outcome.WRONG, faults=(fault,)), reproduces=True)
    (case,) = runner.cases(call_files.write(folder, found, "An example."))
    return runner.run(Job(case, case.variants[0], MODES["cpu-onednn"])).outcome.value


@pytest.mark.parametrize(
    ("words", "shapes"), [("INTERNAL ASSERT FAILED", {(0, 3)}), ("expected a row", set())]
)
def test_an_assertion_on_no_rows_is_a_fault_and_a_refusal_is_none(monkeypatch, words, shapes):
    def example(x):
        torch._check(len(x) > 0, lambda: words)
        return 2 * x

    assert failing_shapes(monkeypatch, example, "cpu") == shapes


@pytest.mark.gpu
@pytest.mark.parametrize(("reach", "shapes"), [(65_535, {(65_537, 3)}), (10**6, set())])
def test_rows_that_a_grid_does_not_reach_are_a_fault(monkeypatch, reach, shapes):
    def example(x):
        return torch.cat([2 * x[:reach], x[reach:]])

    assert failing_shapes(monkeypatch, example, "cuda") == shapes


@pytest.mark.parametrize(
    ("fault", "slope", "result", "outcome"),
    [
        (Fault(f"{FINITE_DIFFERENCES}x", FaultKind.OFF, 0), 3, "Double.apply(x)", "wrong"),
        (Fault(f"{FINITE_DIFFERENCES}x", FaultKind.OFF, 0), 2, "Double.apply(x)", "pass"),
        (Fault("output", FaultKind.SHAPE), 2, "None", "wrong"),
    ],
)
def test_a_case_shows_a_wrong_backward_formula_and_a_missing_result(
    runner, tmp_path, fault, slope, result, outcome
):
    x = Layout((3,), (1,), requires_grad=True)
    call = Call("double", "cpu", {"x": x}, {"x": {"tensor": "x"}}, order=1)
    call = replace(call, source=DOUBLE.format(slope=slope, result=result), returns_one=True)
    assert outcome_of_its_case(runner, tmp_path, call, fault) == outcome


@pytest.mark.parametrize(("stride", "outcome"), [(1, "wrong"), (2, "pass")])
def test_a_case_shows_a_write_beside_a_tensor_that_its_reference_makes_too(
    runner, tmp_path, stride, outcome
):
    source = f"def fill(out):\n    return out.as_strided((3,), ({stride},)).fill_(0).sum()\n"
    call = Call("fill", "cpu", {"out": Layout((3,), (2,))}, {"out": {"tensor": "out"}})
    call = replace(call, source=source, returns_one=True)
    assert outcome_of_its_case(runner, tmp_path, call, Fault("out", FaultKind.OUTSIDE)) == outcome


def test_a_fault_that_needs_an_earlier_call_is_shown_after_its_dense_twin(monkeypatch):
    plans = {}

    def example(x):
        return x.as_strided(x.shape, plans.setdefault(x.shape, x.stride())) * 2

    call = replace(example_call(monkeypatch, example, Layout((4, 3), (1, 4))), returns_one=True)
    right = torch.arange(12.0).view(4, 3)
    for tried, is_right in ((call, True), (metamorphic.after_dense(call), False)):
        plans.clear()
        found = trials.run(tried, 0, {"x": right}).results["output"]
        assert torch.equal(found, 2 * right) == is_right


def test_indices_and_their_table_are_never_halved_together():
    tensors = {"input": Layout((3, 2), (2, 1), dtype="int64"), "weight": Layout((2, 2), (2, 1))}
    call = Call("torch.embedding_bag", "cpu", tensors, {each: {"tensor": each} for each in tensors})
    assert metamorphic.can_split(call, {"input": (0,)})
    assert not metamorphic.can_split(call, {"input": (1,), "weight": (1,)})


@pytest.mark.parametrize("other", [FaultKind.SHAPE, FaultKind.NAN])
def test_wrong_values_do_not_shrink_to_another_fault(other):
    def judge(call, _):
        kind = FaultKind.OFF if call.tensors["x"].count > 1 else other
        return Judgement(Outcome.WRONG, faults=(Fault("output", kind),))

    call = Call("torch.sin", "cpu", {"x": Layout((9,), (1,))}, {"x": {"tensor": "x"}})
    assert reducing.investigate(call, judge=judge).call.tensors["x"].shape == (2,)
