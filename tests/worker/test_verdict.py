"""The verdict as a pure function: it must neither miss a fault nor cry wolf."""

import pytest
import torch

from torchrepro.worker.judge import verdict
from torchrepro.worker.judge.verdict import LIMITS, judge

INF, NAN = float("inf"), float("nan")


@pytest.fixture(scope="module")
def right():
    return torch.randn(4, 16, 125, 125, dtype=torch.float64, generator=torch.manual_seed(0))


def words(finding):
    return finding.fault and finding.fault.words


def fault(actual, expected, precision="float32", **how):
    return words(judge({"y": actual}, {"y": expected}, LIMITS[precision], **how)[0])


def one_off(y):
    y.view(-1)[y.abs().argmax()] += verdict.rms(y)  # Where it is hardest to see.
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
    assert fault(right.half(), right, "float32") is not None


@pytest.mark.parametrize("scale", [1e-12, 1e20])
def test_a_fault_is_found_at_any_scale(right, scale):
    assert fault((right * scale).float(), right * scale) is None
    assert fault((right * scale * 1.01).float(), right * scale) == "off by 1e-2"


def test_a_true_zero_borrows_its_neighbours_scale():
    expected = {"weight": torch.ones(4).double(), "bias": torch.full((4,), 1e-17).double()}

    def faults(bias):
        actual = {"weight": torch.ones(4), "bias": torch.full((4,), bias)}
        return [words(each) for each in judge(actual, expected, 2e-4)]

    assert faults(1e-7) == [None, None]
    assert faults(1e-2) == [None, "off by 1e-2"]


def test_a_small_output_does_not_hide_behind_a_large_one():
    expected = {"large": torch.full((4,), 1e9).double(), "small": torch.full((4,), 1e-4).double()}
    actual = {"large": torch.full((4,), 1e9), "small": torch.full((4,), 1.01e-4)}
    assert [words(each) for each in judge(actual, expected, 2e-4)] == [None, "off by 1e-2"]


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
    assert fault(expected + (expected == 150), expected, own_limits={"y*": 0.01}) is None


def test_the_wrong_element_is_named_across_chunks(monkeypatch, right):
    monkeypatch.setattr(verdict, "_CHUNK", 5000)
    actual = right.float().contiguous(memory_format=torch.channels_last)
    actual[3, 9, 101, 7] += 5
    (finding,) = judge({"y": actual}, {"y": right}, 2e-4)
    assert "at [3, 9, 101, 7]" in finding.detail
