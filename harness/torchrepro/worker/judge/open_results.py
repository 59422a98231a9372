"""Where a single call may differ from its reference, and still be right."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import torch

from torchrepro.shared.operators.formats import FORMATS
from torchrepro.shared.protocol import FaultKind
from torchrepro.worker.judge.compare.findings import Finding

Named = Mapping[str, torch.Tensor]

ORDER_IS_OPEN = "the order of its results is left open"
IN_ANY_ORDER = ("linalg_eig", "linalg_eigvals", "_linalg_eigvals")
# Libraries measure a complex pivot in two ways, and either gives a right factorisation.
_PIVOTS = re.compile(r"(^|_)(lu|lu_factor|lu_with_info|ldl_factor)(_ex)?$")
_BLENDS_PIXELS = re.compile(r"^interpolate$|upsample_bi(linear|cubic)")
_ORDER_OF_A_ROUNDING = -6
_MOST_ORDER_FROM_EQUAL_TERMS = -4


def has_open_pivots(name: str, tensors: Sequence[torch.Tensor]) -> bool:
    return bool(_PIVOTS.search(name)) and any(each.is_complex() for each in tensors)


def is_shared_evenly(output: str, got: Named, inputs: Named) -> bool:
    """Whether it is the gradient of an expanded input, and one value along such an axis."""
    x = {f"grad_{name}": each for name, each in inputs.items()}.get(output)
    if x is None or output not in got:
        return False
    expanded = (axis for axis in range(x.dim()) if x.size(axis) > 1 and not x.stride(axis))
    return any(_is_constant(got[output], axis) for axis in expanded)


def why_rounding(
    name: str, faulty: Sequence[Finding], order: int, inputs: Sequence[torch.Tensor]
) -> str | None:
    """If errors of that power of ten are rounding which the allowance does not model."""
    # Where terms cancel exactly, no lane shows the rounding that a sound kernel leaves.
    if order <= _ORDER_OF_A_ROUNDING:
        return "it is off by a few roundings of float32, no more"
    if _is_from_equal_terms(order, inputs):
        return "it sums equal terms, whose roundings do not cancel"
    if _BLENDS_PIXELS.search(name) and all(map(_is_one_level_off, faulty)):
        return "its pixels are one level off, as each layout's kernel rounds in its own way"
    if name == "histc" and all(map(_is_one_bin_off, faulty)):
        return "it finds a value's bin in 16 bits, so one near an edge may fall into the next"
    return None


def _is_from_equal_terms(order: int, inputs: Sequence[torch.Tensor]) -> bool:
    """Such a sum's error grows with its length, where the allowance grows with the root of it."""
    return order <= _MOST_ORDER_FROM_EQUAL_TERMS and any(
        size * FORMATS["float32"].roundoff >= 10.0**order and _is_constant(x, axis)
        for x in inputs
        if x.dtype is torch.float32
        for axis, size in enumerate(x.shape)
    )


def _is_one_level_off(found: Finding) -> bool:
    got, right = found.comparison.got, found.comparison.right
    is_pixels = found.verdict.fault is FaultKind.DIFFERS and got.dtype is torch.uint8
    return is_pixels and bool((got.short() - right.to(got.device).short()).abs().max() <= 1)


def _is_one_bin_off(found: Finding) -> bool:
    got, right = found.comparison.got, found.comparison.right
    if found.verdict.fault is not FaultKind.OFF or got.element_size() > 2:
        return False
    counted, owed = (each.to(right.device).double().cumsum(0) for each in (got, right))
    is_near = (counted[1:] >= owed[:-1]) & (counted[:-1] <= owed[1:])
    return bool(counted[-1] == owed[-1] and is_near.all())


def _is_constant(x: torch.Tensor, axis: int) -> bool:
    return bool((x == x.narrow(axis, 0, 1)).all())
