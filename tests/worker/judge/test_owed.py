"""What a call owes is never taken from its own result, and a failure of the judge is no pass."""

import ast
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

import judging_support as judged
import spoiling
from judging_support import word
from torchrepro.shared.messages.outcomes import FaultKind, Outcome
from torchrepro.worker import judge
from torchrepro.worker.ops import judging

aten = torch.ops.aten
needs_spoiling = pytest.mark.skipif(not spoiling.CAN_SPOIL, reason="spoiling needs torch 2.9")


def faults(overload, args, change):
    found = judging.before(overload, args, {}).judge(change(overload(*args)))
    assert found.checked
    return [(each.output, each.kind) for each in found.faults]


@pytest.mark.parametrize("lost", [[], [1], [0, 1]])
def test_a_gradient_that_was_asked_for_is_owed(lost):
    x, weight = torch.randn(2, 3, 8), torch.randn(4, 3, 3)
    args = (
        torch.randn(2, 4, 6),
        x,
        weight,
        None,
        [1],
        [0],
        [1],
        False,
        [0],
        1,
        [True, True, False],
    )
    found = faults(
        aten.convolution_backward.default,
        args,
        lambda results: [None if at in lost else each for at, each in enumerate(results)],
    )
    assert found == [(f"output{at}", FaultKind.SHAPE) for at in lost]


@pytest.mark.parametrize(
    ("overload", "dtype", "given"),
    [
        (aten.exp.default, torch.bfloat16, torch.float32),
        (aten.exp.default, torch.int32, torch.float16),
        (aten.argmax.default, torch.float32, torch.int32),
    ],
)
def test_a_result_has_the_dtype_that_is_owed(overload, dtype, given):
    args = (torch.arange(6).to(dtype),)
    assert faults(overload, args, lambda y: y) == []
    assert faults(overload, args, lambda y: y.to(given)) == [("output", FaultKind.DTYPE)]


@pytest.mark.parametrize(
    ("dtype", "found"), [(torch.float32, []), (torch.bfloat16, []), (torch.half, ["output1"])]
)
def test_a_norms_statistics_are_in_float32_or_in_its_inputs_type(dtype, found):
    args = (torch.rand(4, 32).bfloat16(), [32], None, None, 1e-5)
    mean = args[0].double().mean(1, keepdim=True).to(dtype)
    own = faults(aten.native_layer_norm.default, args, lambda each: (each[0], mean, each[2]))
    assert [name for name, _ in own] == found


def test_a_new_result_shares_no_memory_with_an_input():
    x = torch.randn(8)
    assert faults(aten.clone.default, (x,), lambda _: x) == [("output", FaultKind.ALIASING)]


def test_a_compiled_graph_shares_memory_with_an_input_only_where_eager_does():
    args = [torch.randn(8)]
    assert judged.as_graph(lambda x: x * 1, args, lambda x: x) == "wrong"
    assert judged.as_graph(lambda x: x[1:], args) == "right"


@pytest.mark.parametrize(
    ("source", "verdict"), [(slice(1, 4), "overlap"), (slice(1, 6, 2), "wrong")]
)
def test_only_an_output_that_shares_elements_with_an_input_is_undefined(source, verdict):
    x = torch.arange(6.0)
    pending = judging.before(aten.copy_.default, (x[::2], x[source]), {})
    assert word(pending.judge(x[::2])) == verdict


def test_a_judge_that_fails_passes_nothing():
    def broken(x):
        raise KeyError("lost")

    found = judging.judge_whole(torch.sin, [torch.randn(3)], {}, reference=broken)
    assert (found.outcome, word(found)) == (Outcome.INCONCLUSIVE, "judge_failed")
    assert "KeyError" in found.unchecked.words and not found.checked


@pytest.mark.parametrize(("later", "verdict"), [("y", "right"), ("z", "later_call")])
def test_a_later_call_with_other_outputs_is_no_checked_pass(later, verdict):
    def case(make):
        x, names = make.randn(8), iter(["y", later])
        return lambda: {next(names): x.sin()}

    assert judged.of_case(case, calls=2) == verdict


@needs_spoiling
def test_a_formula_in_float64_leaves_the_step_the_dtypes_that_it_names():
    def case(make, dtype=torch.float16):
        x = make.randn(256)
        return lambda: {"y": x.to(torch.float64 if make.is_reference else dtype).exp()}

    assert judged.of_case(case) == "right"
    with spoiling.spoilt("exp", lambda y: y.bfloat16()):
        assert judged.of_case(case) == "wrong"


@pytest.mark.parametrize(("error", "verdict"), [(1e-7, "right"), (1e-4, "unmodelled_rounding")])
def test_beside_an_exact_formula_the_steps_own_rounding_is_measured(error, verdict):
    def case(make):
        x = make.randn(64)

        def step():
            if make.is_reference:
                return {"y": x * make.tensor([0.0, 1.0]).repeat(32)}
            lost = (x.exp().log() - x + error * make.randn(64)) * make.tensor([1.0, 0.0]).repeat(32)
            return {"y": x * make.tensor([0.0, 1.0]).repeat(32) + lost}

        return step

    assert judged.of_case(case) == verdict


@pytest.mark.parametrize(("slope", "verdict"), [(1, "right"), (1.1, "wrong")])
@pytest.mark.parametrize("lowest", [torch.finfo(torch.float32).min, -1e9])
def test_a_huge_mask_neither_fails_finite_differences_nor_hides_a_wrong_formula(
    monkeypatch, slope, verdict, lowest
):
    def example(x, mask):
        return F.softmax((x * slope - (x * slope - x).detach()) + mask, -1)

    monkeypatch.setattr(torch, "example", example, raising=False)
    x = torch.randn(8, 8, generator=torch.manual_seed(0), requires_grad=True)
    mask = torch.full((8, 8), lowest).triu(1).index_fill(0, torch.tensor(0), lowest)
    mask[0] = torch.finfo(torch.float32).min
    assert judged.as_composite(example, (x, mask)) == verdict


def test_every_tensor_that_the_judge_makes_names_its_device():
    """A program may have made CUDA the default."""
    factories = {"tensor", "empty", "zeros", "ones", "full", "arange", "rand", "randn", "randint"}
    worker = Path(judge.__file__).parent.parent
    unplaced = [
        f"{path.name}:{node.lineno}"
        for path in (*worker.glob("judge/**/*.py"), *worker.glob("tensors/*.py"))
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func).removeprefix("torch.") in factories
        and all(each.arg != "device" for each in node.keywords)
    ]
    assert not unplaced
