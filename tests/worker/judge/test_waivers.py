"""Each waiver leaves a fault within its bound unchecked, and one just past that bound wrong."""

from dataclasses import replace

import pytest
import torch

import judging_support as judged
from judging_support import word
from torchrepro.shared.calls.description import Call, Layout, Values
from torchrepro.shared.calls.reasons import Reason
from torchrepro.worker.fuzz import trials
from torchrepro.worker.judge import waivers
from torchrepro.worker.judge.subjects.call import CallSubject
from torchrepro.worker.ops import judging

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def of_result(overload, args, change):
    pending = judging.before(overload, args, {})
    return word(pending.judge(change(overload(*args))))


def of_trial(body, reference="x + 0", **layout):
    x = replace(Layout((4097,), (1,), values=Values(0.5, 1.0)), **layout)
    call = Call("f", "cpu", {"x": x}, {"x": {"tensor": "x"}}, positional=1)
    source, right = (f"def f(x):\n    return {each}\n" for each in (body, reference))
    return word(trials.judge(replace(call, source=source, reference=right), 0))


def test_there_are_at_most_ten_and_each_has_a_reason_of_its_own():
    assert [each.reason for each in waivers.WAIVERS] == [e for e in Reason if e.is_waiver]
    assert len(waivers.WAIVERS) <= 10


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_near_ties_explain_only_the_elements_that_lie_near_one(dtype):
    x = torch.cat([torch.randn(4000), torch.arange(-48, 48) / 4 + 0.125]).to(dtype)

    def graph(x):
        return (x * 4).round()

    def rounding_ties_up(x):
        return (x.float() * 4 + 0.5).floor().to(x.dtype)

    assert judged.as_graph(graph, [x], rounding_ties_up) == "near_ties"
    assert judged.as_graph(graph, [x], lambda x: (x * 4).floor()) == "wrong"


def test_floor_in_place_of_round_is_wrong_in_a_case():
    def case(make):
        x = make.randn(4096, dtype=torch.bfloat16)
        return lambda: {"y": (x * 8).round() if make.is_reference else (x * 8).floor()}

    assert judged.of_case(case) == "wrong"


@pytest.mark.parametrize(("error", "verdict"), [(5e-5, "unmodelled_rounding"), (4e-4, "wrong")])
def test_rounding_in_python_is_waived_up_to_the_fixed_limit(error, verdict):
    def case(make):
        x = make.rand(256)
        return lambda: {"y": x * x.sum().item() * (1 if make.is_reference else 1 + error)}

    assert judged.of_case(case) == verdict


@pytest.mark.parametrize(("error", "verdict"), [(5e-5, "unmodelled_rounding"), (4e-4, "wrong")])
def test_so_is_an_error_that_there_is_no_memory_to_measure(monkeypatch, error, verdict):
    monkeypatch.setattr(CallSubject, "most_bytes", 0)
    assert of_result(aten.exp.default, (torch.randn(256),), lambda y: y * (1 + error)) == verdict


@pytest.mark.parametrize(("error", "verdict"), [(1e-5, "unmodelled_rounding"), (1e-2, "wrong")])
def test_so_is_a_zero_that_only_another_output_gives_a_scale(error, verdict):
    def case(make):
        x, off = make.randn(16, 16), 0 if make.is_reference else error
        return lambda: {"y": x.to_sparse().to_dense(), "zero": x * 0 + off}

    assert judged.of_case(case) == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(1.008, "unmodelled_rounding"), (1.02, "wrong")])
def test_a_compiled_graph_is_waived_up_to_three_times_its_allowance(factor, verdict):
    x = torch.randn(64, 64).bfloat16()
    assert judged.as_graph(torch.exp, [x], lambda x: (x.float().exp() * factor).to(x)) == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(1.015, "unmodelled_rounding"), (1.03, "wrong")])
def test_so_is_a_difference_between_two_runs(factor, verdict):
    args = [torch.randn(64, 64).bfloat16()]
    old = judged.on_the_old_stack(torch.tanh, args)
    assert judged.as_meeting(lambda x: (x.float().tanh() * factor).to(x), args, *old) == verdict


@pytest.mark.parametrize(("error", "verdict"), [(2.5e-6, "few_roundings"), (4e-6, "wrong")])
def test_a_sum_may_be_fifty_roundings_off(error, verdict):
    args = (torch.rand(256, 2) + 1, [1])
    assert of_result(aten.sum.dim_IntList, args, lambda y: y * (1 + error)) == verdict


@pytest.mark.parametrize(
    ("length", "is_equal", "error", "verdict"),
    [
        (1000, True, 5e-5, "equal_terms"),
        (1000, True, 7e-5, "wrong"),
        (1000, False, 5e-5, "wrong"),
        (20_000, True, 2.5e-4, "equal_terms"),
        (20_000, True, 3.5e-4, "wrong"),
    ],
)
def test_a_sum_of_equal_terms_may_be_a_rounding_off_for_each(length, is_equal, error, verdict):
    args = (torch.rand(16, 1 if is_equal else length).expand(16, length) + 1, [1])
    assert of_result(aten.sum.dim_IntList, args, lambda y: y * (1 + error)) == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(1.2, "equal_terms"), (1.3, "wrong")])
def test_fuzz_waives_a_quarter_of_such_a_sum_in_16_bits(factor, verdict):
    equal = {"dtype": "bfloat16", "values": Values(0.5, 0.5)}
    assert of_trial(f"x.sum() * {factor}", "x.sum()", **equal) == verdict


def test_a_long_bag_of_two_rows_sums_equal_terms():
    indices = Layout((1, 65_535), (65_535, 1), dtype="int64", values=Values(0, 1))
    tensors = {"input": indices, "weight": Layout((2, 2), (2, 1))}
    arguments = {name: {"tensor": name} for name in tensors}
    call = Call("torch.nn.functional.embedding_bag", "cpu", tensors, arguments, positional=1)
    found = {word(trials.judge(call, seed)) for seed in range(4)}
    assert "equal_terms" in found and "wrong" not in found


@pytest.mark.parametrize(("levels", "verdict"), [(1, "next_level"), (2, "wrong")])
def test_resized_pixels_may_be_one_level_off(levels, verdict):
    args = (torch.full((1, 3, 4, 4), 9, dtype=torch.uint8), [2, 2], False)
    assert of_result(aten.upsample_bilinear2d.default, args, lambda y: y + levels) == verdict


@pytest.mark.parametrize(
    ("dtype", "counts", "verdict"),
    [
        (torch.bfloat16, [0, 0, 1, 0], "next_level"),
        (torch.bfloat16, [0, 0, 0, 1], "wrong"),
        (torch.bfloat16, [0, 1, 1, 0], "wrong"),
        (torch.float32, [0, 0, 1, 0], "wrong"),
    ],
)
def test_a_16_bit_histogram_may_put_a_value_into_the_next_bin(dtype, counts, verdict):
    args = (torch.tensor([1.9921875], dtype=dtype), 4, 0, 4)
    assert of_result(aten.histc.default, args, lambda y: y.new_tensor(counts)) == verdict


@pytest.mark.parametrize(
    ("result", "verdict"),
    [
        ([2, 3, 0], "right"),
        ([1, 3, 0], "repeated_indices"),
        ([1.5, 3, 0], "wrong"),
        ([1, 2, 0], "wrong"),
        ([1, 3, 1], "wrong"),
        ([1, 3, torch.nan], "wrong"),
    ],
)
def test_of_the_values_for_one_place_any_may_stay_there(result, verdict):
    args = (torch.zeros(3), [torch.tensor([0, 0, 1])], torch.tensor([1.0, 2, 3]))
    assert of_result(aten.index_put.default, args, lambda y: y.new_tensor(result)) == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(1, "shared_gradient"), (1.001, "wrong")])
def test_the_gradient_of_an_expanded_input_may_be_shared_evenly(factor, verdict):
    def sharing(x):
        x.register_hook(lambda grad: (grad.mean() * factor).expand(7))
        return x * weight

    x, weight = torch.randn(1).expand(7).requires_grad_(), torch.arange(7.0)
    upstream, reference = [torch.ones(7)], lambda x: x * weight
    assert (
        word(judging.judge_whole(sharing, [x], {}, upstream=upstream, reference=reference))
        == verdict
    )


def test_torchs_own_strided_views_share_it_so():
    x = torch.randn(1, dtype=torch.float64).expand(7).requires_grad_()
    found = judging.judge_whole(torch.stft, (x, 7), {"center": False, "return_complex": True})
    assert word(found) == "shared_gradient"


@pytest.mark.parametrize(("place", "verdict"), [(0, "forced_overflow"), (1, "wrong")])
def test_a_gradient_may_be_lost_only_where_its_result_overflows(place, verdict):
    def compiled(x):
        x.register_hook(lambda grad: grad.index_fill(0, torch.tensor(place), torch.inf))
        return x.exp()

    x = torch.tensor([11.164, 1.0, 2.0], dtype=torch.half, requires_grad=True)
    upstream = [torch.full_like(x, 0.5)]
    found = judging.judge_whole(compiled, [x], {}, upstream=upstream, reference=torch.exp)
    assert word(found) == verdict


@pytest.mark.parametrize(("row", "verdict"), [(0, "forced_overflow"), (1, "wrong")])
def test_a_product_may_be_lost_only_where_its_terms_overflow(row, verdict):
    args = (torch.tensor([[2e37, -2e37], [0.5, -0.5]]), torch.tensor([[2e38], [1e38]]))
    lose = torch.tensor([[torch.nan], [0.0]] if row == 0 else [[torch.nan], [torch.nan]])
    assert of_result(aten.mm.default, args, lambda y: y + lose) == verdict


@pytest.mark.parametrize(
    ("body", "dtype", "verdict"),
    [
        ("x * 1.0001", "float32", "slight_error"),
        ("x * 1.00013", "float32", "wrong"),
        ("x + 0.24 * (torch.arange(len(x)) == 0).to(x)", "bfloat16", "slight_error"),
        ("x + 0.37 * (torch.arange(len(x)) == 0).to(x)", "bfloat16", "wrong"),
    ],
)
@pytest.mark.parametrize("scale", [1, 2**-10])
def test_fuzz_waives_an_error_that_is_slight_beside_its_own_output(body, dtype, verdict, scale):
    assert of_trial(f"({body}) * {scale}", f"x * {scale}", dtype=dtype) == verdict


@pytest.mark.parametrize(("fault", "verdict"), [("1", "ill_posed"), ("1 - x.stride(0)", "wrong")])
def test_fuzz_waives_repeated_values_only_if_they_fail_in_a_dense_tensor_too(fault, verdict):
    assert of_trial(f"x + ({fault})", strides=(0,)) == verdict


def test_the_correlation_of_one_repeated_value_is_no_finding():
    x = Layout((32,), (0,), dtype="complex128")
    call = Call("torch.corrcoef", "cpu", {"input": x}, {"input": {"tensor": "input"}}, positional=1)
    assert not any(trials.judge(call, seed).outcome.failed for seed in range(20))


@pytest.mark.parametrize(("base", "verdict"), [(-2.0, "ill_posed"), (2.0, "right")])
def test_a_result_that_is_nan_owes_no_nan_in_its_gradient(base, verdict):
    """In bfloat16, the derivative's exponent rounds to -1, which a negative base can take."""
    x, power = (torch.tensor([each, 3.0], dtype=torch.bfloat16) for each in (base, 0.001))
    assert word(judging.judge_whole(torch.pow, (x.requires_grad_(), power), {})) == verdict


def test_a_finite_result_owes_the_nan_of_its_gradient():
    x = torch.tensor([0.0, 1.0], requires_grad=True)
    found = judging.judge_whole(torch.abs, (x,), {}, reference=lambda x: x.square().sqrt())
    assert word(found) == "wrong"
