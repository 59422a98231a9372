"""Faults that the float64 kernel shares, planted in every dtype at once."""

import math

import pytest
import torch
from torch.nn import functional as F

import spoiling
from judging_support import as_composite, as_operators

pytestmark = pytest.mark.skipif(not spoiling.CAN_SPOIL, reason="spoiling needs torch 2.9")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def always(*_):
    return True


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kernel", "function", "dtype", "error"),
    [
        ("special_erfcx", torch.special.erfcx, torch.float64, 2e-8),
        ("softplus", F.softplus, torch.float32, 3e-3),
        ("lgamma", torch.lgamma, torch.float32, 3e-3),
        ("special_i0e", torch.special.i0e, torch.float32, 3e-3),
    ],
)
def test_exact_arithmetic_shows_what_float64_shares(kernel, function, dtype, error, device):
    x = torch.linspace(3, 30, 500, dtype=dtype, device=device)
    assert as_operators(function, [x]) == as_composite(function, [x]) == "right"
    with spoiling.spoilt(kernel, spoiling.scaled(1 + error), device, when=always):
        assert as_operators(function, [x]) == as_composite(function, [x]) == "wrong"


def test_a_lost_tail_is_a_fault_only_where_it_is_the_whole_result():
    tail = torch.tensor([9.0, 12.0], dtype=torch.float64)
    assert as_operators(torch.erfc, [tail]) == "right"
    with spoiling.spoilt("erfc", lambda y: (y + 1) - 1, when=always):
        assert as_operators(torch.erfc, [tail]) == "wrong"
        assert as_operators(torch.erfc, [torch.cat([tail, tail - 10])]) == "right"


@pytest.mark.parametrize("device", DEVICES)
def test_an_exact_tie_goes_to_the_even_level(device):
    x = (torch.arange(-20.0, 20, device=device) + 0.5) / 4
    arguments = [x, 0.25, 3, -128, 127]
    fake = torch.fake_quantize_per_tensor_affine
    assert as_operators(fake, arguments) != "wrong"
    away = (x * 4 + x.sign() / 2) / 4
    with spoiling.spoilt(f"{fake.__name__}_cachemask", lambda y: away.to(y), device, when=always):
        assert as_operators(fake, arguments) == "wrong"


@pytest.mark.filterwarnings(
    "ignore:.*Overriding a previously:UserWarning", "ignore:Warning only once"
)
def test_whole_numbers_are_held_to_pythons():
    x, other = torch.tensor([7, -7, 2**62 + 1]), torch.tensor([-2, 2, 3])
    assert as_operators(torch.floor_divide, [x, other]) == "right"
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("floor_divide", lambda a, b: (a.double() / b).floor().long(), "CPU")
        torch.library._impls.discard("aten/floor_divide/CPU")
        assert as_operators(torch.floor_divide, [x, other]) == "wrong"


def test_a_nan_at_infinity_is_outvoted_by_the_limit_and_the_decomposition():
    x = torch.tensor([1.0, math.inf, -math.inf])
    assert as_operators(F.hardsigmoid, [x]) == "right"
    assert as_operators(torch.softmax, [x, 0]) == "nan_in_reference"
    given = []
    with spoiling.spoilt(
        "hardsigmoid", lambda y: y + 0 * given[-1], when=lambda _, x: not given.append(x)
    ):
        assert as_operators(F.hardsigmoid, [x]) == "wrong"


def test_two_halves_decide_between_a_kernel_and_its_decomposition():
    x = torch.randn(64)
    with spoiling.spoilt("softplus", spoiling.scaled(1.1), when=lambda y, *_: len(y) == 64):
        assert as_operators(F.softplus, [x]) == "wrong"


@pytest.mark.gpu
def test_a_part_of_a_large_call_is_judged_on_the_other_device():
    x = torch.randn(64, 8, 32, 32, device="cuda")
    assert as_operators(F.avg_pool2d, [x, 2]) == "right"
    with spoiling.spoilt("avg_pool2d", spoiling.scaled(1.01), "cuda", when=always):
        assert as_operators(F.avg_pool2d, [x, 2]) == "wrong"
