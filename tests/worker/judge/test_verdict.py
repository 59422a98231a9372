"""The verdict as a pure function: it must neither miss a fault nor cry wolf."""

import pytest
import torch

from torchrepro.shared.operators.formats import FORMATS
from torchrepro.worker.judge.compare import allowance, magnitudes, mismatch_report, verdict
from torchrepro.worker.judge.compare.precision import of_dtype
from torchrepro.worker.judge.compare.verdict import Comparison

INF, NAN = float("inf"), float("nan")


@pytest.fixture(scope="module")
def right():
    torch.set_num_threads(1)  # Two would wait for each other beside the other tests.
    return torch.randn(4, 16, 125, 125, dtype=torch.float64, generator=torch.manual_seed(0))


def result(actual, expected, precision="float32", allowed=None):
    if allowed is None and actual.is_floating_point():
        allowed = allowance.fixed(expected, None, FORMATS[precision].limit, of_dtype(actual.dtype))
    comparison = Comparison(actual, expected, allowed, verdict.scales({"y": expected})["y"])
    found = mismatch_report.OutputVerdict(
        "y", comparison, verdict.judge(comparison), FORMATS[precision].limit
    )
    return mismatch_report.result([found], precision, checked=True)


def fault(*given, **how):
    return result(*given, **how).errors[0].fault


def one_off(y):
    y.view(-1)[y.abs().argmax()] += magnitudes.rms(y)  # Where it is hardest to see.
    return y


@pytest.mark.parametrize("precision", ["float32", "tf32"])
@pytest.mark.parametrize(
    ("plant", "found"),
    [
        (lambda y: y * 1.01, "off by 1e-2"),
        (lambda y: y.index_fill(1, torch.tensor(3), 0), "off by 1e-1"),
        (one_off, "off by 1e"),
        (lambda y: y.put(torch.tensor(777), torch.tensor(NAN)), "has NaN"),
        (lambda y: y.put(torch.tensor(777), torch.tensor(INF)), "has the wrong Inf"),
        (lambda y: y.transpose(2, 3), "off by 1e0"),
        (lambda y: y[:1], "has the wrong shape"),
        (lambda y: y * 1e30, "off by 1e2 or more"),
    ],
)
def test_a_planted_fault_is_found(right, plant, found, precision):
    assert fault(plant(right.float()), right, precision).startswith(found)


@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16"])
def test_rounding_is_no_fault(right, name):
    assert fault(right.to(getattr(torch, name)), right, name) is None


def test_the_limit_follows_the_precision(right):
    largest = allowance.fixed(right, None, FORMATS["float32"].large_limit, "float32")
    assert fault(right.half().float(), right, allowed=largest) == "off by 1e-4"


@pytest.mark.parametrize("scale", [1e-25, 1e-12, 1e20])
def test_a_fault_is_found_at_any_scale(right, scale):
    assert fault((right * scale).float(), right * scale) is None
    assert fault((right * scale * 1.01).float(), right * scale) == "off by 1e-2"


@pytest.mark.parametrize("fill", [-1e4, -1e9, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("kept", [0.5, 0.02])
def test_a_mask_hides_nothing_under_a_fixed_limit(right, fill, kept):
    masked = torch.rand(right.shape, generator=torch.manual_seed(1)) > kept
    expected = right.masked_fill(masked, fill)
    assert fault(expected.float(), expected) is None
    assert fault((right * 1.01).masked_fill(masked, fill).float(), expected) == "off by 1e-2"


@pytest.mark.parametrize(
    ("actual", "expected", "found"),
    [
        ([1, NAN, -INF], [1, NAN, -INF], None),
        ([1, 2], [1, NAN], "lacks NaN"),
        ([1, INF], [1, -INF], "has the wrong Inf"),
        ([1, 3e38], [1, INF], "has the wrong Inf"),
        ([2, INF], [1, INF], "off by 1e0"),
        ([], [], None),
    ],
)
def test_positions_of_nan_and_inf_count(actual, expected, found):
    assert fault(torch.tensor(actual).float(), torch.tensor(expected).double()) == found


def test_an_honest_overflow_is_no_fault():
    expected = torch.tensor([1.0, 1e6]).double()
    assert fault(expected.half(), expected, "float16") is None


def test_whole_numbers_are_exact_unless_given_a_tolerance():
    expected = torch.arange(100, 200)
    assert fault(expected + (expected == 150), expected) == "differs"
    assert (
        fault(expected + (expected == 150), expected, allowed=allowance.declared(0.01, 150)) is None
    )


def test_a_failure_says_where_and_how_many(right):
    actual = right.float().contiguous(memory_format=torch.channels_last)
    actual[0, 2, 3, 4] += 1
    actual[3, 9, 101, 7] += 5
    (error,) = result(actual, right).errors
    assert (error.first_wrong.index, error.worst_wrong.index) == ((0, 2, 3, 4), (3, 9, 101, 7))
    assert float(error.worst_wrong.got) == pytest.approx(right[3, 9, 101, 7].item() + 5, rel=1e-5)
    assert error.detail.startswith("2 of 1,000,000 elements; first at [0, 2, 3, 4]: ")


@pytest.mark.parametrize("dtype", [torch.int64, torch.float64])
def test_whole_numbers_are_shown_whole(dtype):
    expected = torch.tensor([5, 123_456_789], dtype=dtype)
    message = result(expected + torch.tensor([0, 1]), expected, "float64").message
    assert "1 of 2 elements; first at [1]: 123456790, expected 123456789" in message


def test_the_plain_limits_show_the_fault_and_admit_a_sound_result(right):
    actual = one_off(right.float())
    (error,) = result(actual, right).errors
    assert torch.allclose(right.float().double(), right, error.rtol, error.atol)
    assert not torch.allclose(actual.double(), right, error.rtol, error.atol)


@pytest.mark.parametrize("lanes", [3, 12])
def test_a_measured_allowance_follows_each_elements_own_noise(lanes):
    draws = torch.manual_seed(2)
    sizes = torch.logspace(-12, 6, 64, dtype=torch.float64)[:, None]
    expected = torch.randn(64, 512, dtype=torch.float64, generator=draws) * sizes

    def noisy(times=1):
        return expected + torch.randn(64, 512, generator=draws) * sizes * 1e-5 * times

    allowed = allowance.measured(expected, [noisy() for _ in range(lanes)], "float32", "float32")
    assert fault(noisy(0.5), expected, allowed=allowed) is None
    assert fault(noisy(5), expected, allowed=allowed) is not None
    assert fault(noisy(0.5).index_fill(0, torch.tensor(0), 0), expected, allowed=allowed)
