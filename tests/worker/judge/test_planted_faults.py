"""One table of faults in kernels that look like torch's own. Every subject gives one verdict."""

import math

import pytest
import torch

import spoiling
from judging_support import SUBJECTS, verdicts
from spoiling import last_element, noisy, rounded_to, scaled

pytestmark = pytest.mark.skipif(not spoiling.CAN_SPOIL, reason="spoiling needs torch 2.9")

CHANGES = {
    "zeros": torch.zeros_like,
    "negated": torch.neg,
    "a NaN": last_element(lambda *_: math.nan),
    "an Inf": last_element(lambda *_: math.inf),
    "one element": spoiling.one_element,
    "a row zeroed": spoiling.row_zeroed,
    "transposed": spoiling.transposed,
    "stale": spoiling.stale,
    "a row short": lambda y: y[1:],
    "stored in bfloat16": lambda y: y.bfloat16(),
    "stored in float32": lambda y: y.float(),
    "through bfloat16": rounded_to(torch.bfloat16),
    "through float16": rounded_to(torch.float16),
    "through float32": rounded_to(torch.float32),
    "one lower": lambda y: y - (torch.arange(y.shape[-1]) % 2).to(y),
    **{f"times 1+{size:g}": scaled(1 + size) for size in (0.1, 3e-2, 4e-3, 1e-3, 2e-4, 1e-4, 1e-5)},
    **{f"noise of {size:g}": noisy(size) for size in (5e-2, 6e-3, 1e-3, 1e-5)},
}
GROSS = (
    "zeros",
    "negated",
    "a NaN",
    "an Inf",
    "one element",
    "a row zeroed",
    "transposed",
    "stale",
)


def rows(dtype, changes, kernels):
    return [(kernel, dtype, change) for change in changes for kernel in kernels.split()]


FAULTS = [
    *rows("float32", GROSS, "exp mm"),
    *rows("bfloat16", GROSS, "_softmax native_layer_norm"),
    *rows("float16", ["zeros", "one element", "stale"], "gelu cumsum avg_pool2d"),
    *rows("float32", ["a row short", "stored in bfloat16"], "exp tanh mm _softmax"),
    *rows("float64", ["stored in float32", "through float32"], "exp tanh mm"),
    *rows("float32", ["through bfloat16", "through float16"], "exp mm cumsum"),
    *rows("float32", ["one lower"], "round"),
    *rows("float32", ["times 1+0.001", "noise of 0.001"], "gelu convolution sum.dim_IntList"),
    *rows("float32", ["times 1+0.0002"], "exp tanh native_layer_norm"),
    *rows("bfloat16", ["times 1+0.1"], "gelu convolution sum.dim_IntList _softmax"),
    # One rounding is up to 0.4% in bfloat16, and up to 0.05% in float16.
    *rows("bfloat16", ["times 1+0.03", "noise of 0.05"], "tanh mm native_layer_norm"),
    *rows("float16", ["times 1+0.004", "noise of 0.006"], "tanh mm native_layer_norm"),
]
FINER_FAULTS = rows("float32", ["times 1+0.0001", "times 1+1e-05", "noise of 1e-05"], "exp tanh")
"""Below the limit of a large step, which holds where two runs meet and for what `fuzz` reports."""


@pytest.mark.parametrize(("kernel", "dtype", "change"), FAULTS)
def test_a_planted_fault_is_wrong_as_every_subject(kernel, dtype, change):
    found = verdicts(kernel, dtype, CHANGES[change])
    assert found == dict.fromkeys(found, "wrong")


@pytest.mark.parametrize(("kernel", "dtype"), sorted({each[:2] for each in FAULTS}))
def test_the_sound_kernel_is_right_as_every_subject(kernel, dtype):
    found = verdicts(kernel, dtype)
    assert found == dict.fromkeys(found, "right")


@pytest.mark.parametrize(("kernel", "dtype", "change"), FINER_FAULTS)
def test_a_finer_fault_is_wrong_where_it_is_measured_and_waived_by_fuzz(kernel, dtype, change):
    found = verdicts(kernel, dtype, CHANGES[change])
    assert [found[name] for name in SUBJECTS] == ["wrong"] * 4 + ["slight_error"]


def test_three_percent_of_a_bfloat16_exponential_is_no_pass_even_where_runs_meet():
    found = verdicts("exp", "bfloat16", scaled(1.03))
    assert found == {**dict.fromkeys(SUBJECTS, "wrong"), "meeting": "unmodelled_rounding"}


@pytest.mark.parametrize("size", [1e-7, 5e-7, 1e-6, 3e-6, 1e-3])
@pytest.mark.parametrize("kernel", ["exp", "mm"])
def test_a_kernel_that_is_known_to_be_replaced_gets_the_verdicts_of_torchs_own(kernel, size):
    own, replaced = (verdicts(kernel, "float32", noisy(size), hidden=e) for e in (True, False))
    assert own == replaced
