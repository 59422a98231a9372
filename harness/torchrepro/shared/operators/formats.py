"""The number formats: how finely each rounds, and the limits on error that need no measurement."""

from __future__ import annotations

from typing import NamedTuple


class Format(NamedTuple):
    bits: int
    roundoff: float
    """The largest relative error of one rounding."""
    underflow: float
    """The absolute error of rounding a number that is too small for the format."""
    small_limit: float
    """Within this relative error, a small step passes without having its allowance measured."""
    large_limit: float
    """The same for a large step, where measuring costs many times the reference."""
    limit: float
    """The limit on relative error where no allowance can be measured."""


FORMATS = {
    "float8_e8m0fnu": Format(8, 2**-1, 2**-127, 0.12, 0.6, 0.6),
    "float4_e2m1fn_x2": Format(8, 2**-2, 2**-2, 6e-2, 0.3, 0.3),
    "float8_e5m2": Format(8, 2**-3, 2**-17, 3e-2, 0.15, 0.15),
    "float8_e5m2fnuz": Format(8, 2**-3, 2**-18, 3e-2, 0.15, 0.15),
    "float8_e4m3fn": Format(8, 2**-4, 2**-10, 1.5e-2, 7.5e-2, 7.5e-2),
    "float8_e4m3fnuz": Format(8, 2**-4, 2**-11, 1.5e-2, 7.5e-2, 7.5e-2),
    # Many kernels flush subnormal numbers to zero in the formats that have float32's range.
    "bfloat16": Format(16, 2**-8, 2**-126, 4e-3, 2e-2, 4e-2),
    "float16": Format(16, 2**-11, 2**-25, 5e-4, 2.5e-3, 5e-3),
    "tf32": Format(32, 2**-11, 2**-126, 5e-4, 2.5e-3, 5e-3),
    "float32": Format(32, 2**-24, 2**-126, 3e-7, 1e-4, 2e-4),
    # Not 2**-53: the reference is itself computed in float64, so its own error counts too.
    "float64": Format(64, 2**-49, 2**-1022, 2e-15, 1e-11, 1e-9),
}
"""By the name of its dtype, coarsest first."""

HALVES = frozenset(name for name, each in FORMATS.items() if each.bits == 16)
COMPLEX = {
    "bcomplex32": "bfloat16",
    "complex32": "float16",
    "complex64": "float32",
    "complex128": "float64",
}
"""The format of each complex dtype's two parts."""
INTEGER_BITS = {f"{sign}int{bits}": bits for sign in ("", "u") for bits in (8, 16, 32, 64)}


def is_float(dtype: str) -> bool:
    """Whether it is real or complex, as against whole numbers and truth values."""
    return dtype in FORMATS or dtype in COMPLEX


def itemsize(dtype: str) -> int:
    """In bytes."""
    if dtype in COMPLEX:
        return 2 * itemsize(COMPLEX[dtype])
    return (FORMATS[dtype].bits if dtype in FORMATS else INTEGER_BITS.get(dtype, 8)) // 8
