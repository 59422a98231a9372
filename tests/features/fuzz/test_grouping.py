"""Failing calls with one cause become one finding, and those with two stay two."""

import random
from dataclasses import replace

import pytest
import torch

from support import STACK
from torchrepro.features.fuzz import confirming
from torchrepro.features.fuzz.schedule import Schedule
from torchrepro.model.cells.modes import MODES
from torchrepro.model.changes.nights import FuzzFinding
from torchrepro.shared.calls import call_changes
from torchrepro.shared.calls.description import Call, Layout, Values
from torchrepro.shared.calls.judgements import FINITE_DIFFERENCES, Judgement
from torchrepro.shared.messages.fuzzing import EFFORT_OF_COMPILING, LAYOUT_CAUSE
from torchrepro.shared.messages.outcomes import Fault, FaultKind, Outcome
from torchrepro.worker.fuzz import causes, layouts, samples, trials
from torchrepro.worker.fuzz.generators import chains
from torchrepro.worker.fuzz.sampler import CallSampler

GPU_STACK = replace(STACK, torch="2.11.0", cudnn="9.19.0")
LAYOUT, PLAIN = f"cpu batch_norm{LAYOUT_CAUSE}its data", "cpu batch_norm: wrong"


def call_of(operator, **tensors):
    arguments = {name: {"tensor": name} for name in tensors}
    return Call(operator, "cpu", tensors, arguments, positional=1)


def cause(sliced, outcome=Outcome.WRONG, error=None):
    """Of a kernel that fails unless all of its tensors are dense."""
    shapes = {"input": (4, 4), "other": (4, 4), "weight": (4,), "bias": (4,), "out": (4, 4)}
    tensors = {name: Layout(shape, ()).dense() for name, shape in shapes.items()}
    wide = tuple(2 * each for each in tensors[sliced].strides)
    tensors[sliced] = replace(tensors[sliced], strides=wide)

    def judge(call):
        is_dense = all(each.is_dense for each in call.tensors.values())
        return Judgement(Outcome.PASS if is_dense else outcome)

    return causes.of(call_of("torch.example", **tensors), Judgement(outcome, error=error), judge)


def test_tensors_of_one_role_share_a_cause_whether_they_crash_or_not():
    assert cause("input") == cause("other") == cause("input", Outcome.CRASH)
    assert cause("weight") == cause("bias")
    assert len({cause("input"), cause("weight"), cause("out")}) == 3


def test_one_layout_that_is_refused_in_other_words_has_one_cause():
    refusals = {cause("input", Outcome.ERROR, words) for words in ("E: this", "E: that")}
    assert len(refusals) == 1 and cause("input") not in refusals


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
    finding = FuzzFinding("batch_norm", "", Outcome.WRONG, "", "cpu-onednn", earlier[0], "")
    found = confirming.absorbed([replace(finding, advisory=earlier[1])], lead)
    assert (found and [each.advisory for each in found]) == advisories


def test_an_empty_batch_of_matrices_is_never_grown_with_values_that_have_no_structure():
    draw = CallSampler(random.Random(0), "cpu", 1000)
    for batch, may_grow in ((0, False), (2, True)):
        call = call_of("torch.linalg.cholesky_ex", input=Layout((batch, 3, 3), ()).dense())
        assert bool(samples.draw_axes(call, draw)) == may_grow


def test_a_gradient_of_the_wrong_shape_has_the_cause_of_one_with_wrong_values():
    call = call_of("torch.example", input=Layout((4,), (1,)))
    refused = Judgement(Outcome.ERROR, error="RuntimeError: F returned an invalid gradient at 2")
    found = {causes.of(call, e, lambda _: refused) for e in (refused, Judgement(Outcome.WRONG))}
    assert len(found) == 1


def test_the_dense_twin_of_an_expanded_upstream_gradient_gets_its_values():
    call = call_of("torch.sin", input=Layout((5,), (1,), requires_grad=True))
    call = replace(call, order=1, gradients={"0": Layout((5,), (0,))})
    own, twin = trials.run(call, 0), call_changes.all_dense(call)
    assert not trials.are_equal(own.results, trials.run(twin, 0).results)
    assert trials.are_equal(own.results, trials.run(twin, 0, trials.values_of(call, 0)).results)


@pytest.mark.parametrize(
    ("operator", "layout", "known"),
    [
        ("avg_pool1d", Layout((1, 1, 3), (1, 1, 1)), "avg_pool_channels_last_padding"),
        ("avg_pool2d", Layout((1, 1, 1, 3), (1, 1, 1, 1)), "avg_pool_channels_last_padding"),
        ("avg_pool2d", Layout((1, 1, 1, 3), (6, 6, 6, 2)), None),
        ("avg_pool3d", Layout((1, 1, 1, 3), (1, 1, 1, 1)), None),
    ],
)
def test_a_known_fault_is_told_through_another_operator_and_a_layout_that_looks_alike(
    operator, layout, known
):
    call = replace(call_of(f"torch.nn.functional.{operator}", input=layout), device="cuda", order=1)
    assert confirming.advisory(call, Judgement(Outcome.WRONG), GPU_STACK, call) == known


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_half_precision_complex_results_can_be_compared():
    x = torch.ones(3, dtype=torch.complex32)
    assert trials.are_equal({"y": x}, {"y": x.clone()})
    assert not trials.are_close({"y": x}, {"y": torch.zeros_like(x)})


@pytest.mark.parametrize(
    ("outcome", "shape", "mask", "order", "known"),
    [
        (Outcome.WRONG, (0, 1, 2, 8), "bool", 0, "sdpa_empty_batch"),
        (Outcome.WRONG, (1, 1, 2, 8), "float32", 0, "sdpa_float32_mask"),
        (Outcome.CRASH, (0, 1, 1, 256), "bool", 1, None),
        (Outcome.WRONG, (2, 1, 2, 8), None, 1, None),
    ],
)
def test_among_many_known_faults_of_one_operator_a_match_needs_what_sets_one_apart(
    outcome, shape, mask, order, known
):
    tensors = dict.fromkeys(("query", "key", "value"), Layout(shape, (), 0, "bfloat16").dense())
    if mask:
        tensors["attn_mask"] = Layout((1, 1), (1, 1), 0, mask)
    call = call_of("torch.nn.functional.scaled_dot_product_attention", **tensors)
    call = replace(call, device="cuda", order=order)
    assert confirming.advisory(call, Judgement(outcome), GPU_STACK, call) == known


@pytest.mark.parametrize(("kernel", "known"), [(1, "conv_transpose2d_stale_plan"), (3, None)])
def test_a_fault_of_1x1_kernels_does_not_stand_for_other_kernels(kernel, known):
    image, weight = (Layout(each, ()).dense() for each in ((2, 4, 5, 5), (4, 1, kernel, kernel)))
    call = call_of("torch.nn.functional.conv_transpose2d", input=image, weight=weight)
    call = replace(call, device="cuda", order=1)
    assert confirming.advisory(call, Judgement(Outcome.WRONG), GPU_STACK, call) == known


def test_a_heavy_operator_gets_its_share_from_the_start_though_each_round_compiles():
    weights = {"chain": 200.0, **{str(number): 1.0 for number in range(100)}}
    rounds, taken = Schedule(0, {(MODES["cpu-compile"],): weights}), []
    for _ in range(60):
        taken.append(rounds.take())
        rounds.give_back(taken[-1], EFFORT_OF_COMPILING, [])
    assert 30 < sum(each.operator == "chain" for each in taken) < 50


def test_chains_that_fail_through_one_view_or_for_a_layout_share_a_cause():
    def judge(call):
        is_wrong = "unfold" in call.source or "sin" in call.source or layouts.unusual(call)
        return Judgement(Outcome.WRONG if is_wrong else Outcome.PASS)

    found = set()
    for seed in range(60):
        call = chains.chain("", CallSampler(random.Random(seed), "cpu", 10**9))
        call = layouts.varied(call, random.Random(seed), ["x", "y"]) if seed % 2 else call
        if judge(call).outcome.failed:
            found.add(causes.of(call, judge(call), judge))
    shared = {"cpu chain: an update through unfold", f"cpu chain{LAYOUT_CAUSE}its data"}
    assert shared < found and all("sin" in each for each in found - shared)


def test_a_compiled_call_that_eager_mode_refuses_is_no_finding():
    call = call_of("torch.Tensor.neg_", input=Layout((4,), (0,)))
    assert trials.judge(replace(call, compiled=True), 0) is trials.REFUSED


def test_a_vector_that_only_the_channels_last_kernel_misreads_is_the_cause():
    image, weight = Layout((2, 3, 2, 2), (12, 1, 6, 3)), Layout((3,), (2,))

    def judge(call):
        is_wrong = all(each.oddities for each in call.tensors.values())
        return Judgement(Outcome.WRONG if is_wrong else Outcome.PASS)

    call = call_of("torch.example", input=image, weight=weight)
    assert causes.of(call, judge(call), judge) == cause("weight")


@pytest.mark.parametrize(
    ("output", "known"), [(FINITE_DIFFERENCES, "antialias_to_width_one"), ("grad_", None)]
)
def test_a_forward_fault_is_told_by_a_gradient_that_disagrees_with_it(output, known):
    call = call_of("torch.nn.functional.interpolate", input=Layout((1, 1, 3, 1), ()).dense())
    arguments = {**call.arguments, "size": [2, 1], "mode": "bilinear", "antialias": True}
    call = replace(call, arguments=arguments, order=1)
    found = Judgement(Outcome.WRONG, faults=(Fault(f"{output}input", FaultKind.OFF),))
    assert confirming.advisory(call, found, replace(STACK, torch="2.14.1"), call) == known


@pytest.mark.parametrize(
    ("sliced", "known"), [("weight", "batch_norm_strided_weight"), ("input", None)]
)
def test_a_fault_of_a_sliced_vector_does_not_stand_for_sliced_data(sliced, known):
    tensors = {"input": Layout((4, 3), (3, 1)), "weight": Layout((3,), (1,))}
    wide = tuple(2 * each for each in tensors[sliced].strides)
    tensors[sliced] = replace(tensors[sliced], strides=wide)
    call = replace(call_of("torch.nn.functional.batch_norm", **tensors), order=1)
    stack = replace(STACK, torch="2.14.1")
    assert confirming.advisory(call, Judgement(Outcome.WRONG), stack, call) == known


def test_a_wrong_bag_whose_indices_have_another_name_is_a_finding():
    whole = {"dtype": "int64", "values": Values(0, 0)}
    indices, offsets = Layout((4,), (1,), **whole), Layout((1,), (1,), **whole)
    call = call_of(
        "torch.embedding_bag", weight=Layout((2, 2), (2, 1)), indices=indices, offsets=offsets
    )
    doubled = "torch.embedding_bag(2 * weight, indices, offsets)"
    call = replace(call, reference=f"def f(weight, indices, offsets):\n    return {doubled}\n")
    assert trials.judge(call, 0).outcome is Outcome.WRONG


CUBE, SLICED = Layout((2, 3, 4, 4), ()).dense(), Layout((2, 3, 4, 4), (96, 32, 8, 2))
LAST, EMPTY = CUBE.dense(channels_last=True), Layout((0, 4), (4, 1))
FAR = replace(CUBE, values=Values(85.0, 93.0, is_extreme=True))
OFF, INF = (
    Judgement(Outcome.WRONG, faults=(Fault("output", each),))
    for each in (FaultKind.OFF, FaultKind.INF)
)
MKL, ODD_OFFSET = (
    Judgement(Outcome.ERROR, error=f"RuntimeError: {each}")
    for each in (
        "MKL FFT error: Intel oneMKL DFTI ERROR: Inconsistent configuration parameters",
        "Tensor must have a storage_offset divisible by 2",
    )
)


@pytest.mark.parametrize(
    ("operator", "tensors", "found", "known"),
    [
        ("torch.triu", {"input": CUBE, "out": SLICED}, OFF, "triu_out_strided_batch"),
        ("torch.tril", {"input": CUBE, "out": LAST}, OFF, "triu_out_strided_batch"),
        ("torch.tril", {"input": SLICED, "out": CUBE}, OFF, None),
        ("torch.lu_unpack", {"LU_data": CUBE, "out1": LAST}, OFF, "lu_unpack_out_sliced_batch"),
        ("AdamW", {"weights0": SLICED}, OFF, "fused_adam_transposed_gradient"),
        ("Adagrad", {"gradients0": LAST}, OFF, "fused_adam_transposed_gradient"),
        ("Adagrad", {"gradients0": CUBE}, OFF, None),
        ("RMSprop", {"gradients0": SLICED}, OFF, None),
        ("torch.nn.functional.batch_norm", {"input": SLICED}, OFF, None),
        ("torch.special.i1", {"input": FAR}, INF, "i0_early_overflow"),
        ("torch.special.i1", {"input": FAR}, OFF, None),
        ("torch.special.i1", {"input": CUBE}, INF, None),
        ("torch.fft.ihfft", {"input": EMPTY}, MKL, "rfft_empty_batch"),
        ("torch.fft.rfft", {"input": CUBE}, MKL, None),
        ("torch.stft", {"input": CUBE}, ODD_OFFSET, "stft_gradient_odd_offset"),
        ("torch.fft.fft", {"input": CUBE}, ODD_OFFSET, None),
    ],
)
def test_a_repeat_is_told_through_its_kin_and_any_strides_of_the_same_role(
    operator, tensors, found, known
):
    call = replace(call_of(operator, **tensors), source=None if "." in operator else "def f(): ...")
    assert confirming.advisory(call, found, replace(STACK, torch="2.14.1"), call) == known
