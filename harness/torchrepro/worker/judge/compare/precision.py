"""From torch's dtypes to the table of number formats."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from torchrepro.shared.operators.formats import COMPLEX, FORMATS


def is_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).rpartition(".")[2]


def of_dtype(dtype: torch.dtype) -> str:
    """The format of a floating-point or complex dtype."""
    name = dtype_name(dtype)
    return COMPLEX.get(name, name)


def coarsest(names: Iterable[str], default: str = "float32") -> str:
    present = set(names)
    return next((name for name in FORMATS if name in present), default)


def is_coarser(one: str, other: str) -> bool:
    return FORMATS[one].roundoff > FORMATS[other].roundoff


def is_narrower(one: torch.dtype, other: torch.dtype) -> bool:
    return is_float(one) and is_float(other) and is_coarser(of_dtype(one), of_dtype(other))


def widest(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype
