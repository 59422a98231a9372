"""The floating-point formats: how finely each rounds, and its fixed limit on error."""

from __future__ import annotations

from collections.abc import Iterable

import torch

ROUNDOFF = {
    "float8": 2.0**-3,
    "bfloat16": 2.0**-8,
    "float16": 2.0**-11,
    "tf32": 2.0**-11,
    "float32": 2.0**-24,
    # Not 2**-53: the reference is itself computed in float64, so its own error counts too.
    "float64": 2.0**-49,
}
"""The largest relative error of one rounding, coarsest first."""

LIMITS = {
    "float8": 0.15,
    "bfloat16": 4e-2,
    "float16": 5e-3,
    "tf32": 5e-3,
    "float32": 2e-4,
    "float64": 1e-9,
}
"""The limit on overall relative error where no allowance is measured."""

UNDERFLOW = {"float8": 2.0**-10, "float16": 2.0**-25, "float64": 2.0**-1022}
_UNDERFLOW_OF_FLOAT32 = 2.0**-126  # Many kernels flush subnormal numbers to zero.
_OF_COMPLEX = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


def is_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).rpartition(".")[2]


def of_dtype(dtype: torch.dtype) -> str:
    """The format of a floating-point or complex dtype."""
    name = dtype_name(dtype)
    return _OF_COMPLEX.get(name) or (name if name in ROUNDOFF else "float8")


def coarsest(names: Iterable[str], default: str = "float32") -> str:
    present = set(names)
    return next((name for name in ROUNDOFF if name in present), default)


def is_coarser(one: str, other: str) -> bool:
    return ROUNDOFF[one] > ROUNDOFF[other]


def underflow(name: str) -> float:
    """The absolute error of rounding a number that is too small for the format."""
    return UNDERFLOW.get(name, _UNDERFLOW_OF_FLOAT32)


def widest(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype
