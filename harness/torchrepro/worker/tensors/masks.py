"""The masks of attention, which hold truth values or numbers to add to its scores."""

from __future__ import annotations

import math

import torch

NAMES = ("attn_mask", "attn_bias")
"""Of the arguments that take one."""
_HIDES = -1e4
"""The mildest number that models add for a hidden key."""


def hidden(mask: torch.Tensor) -> torch.Tensor:
    return mask <= _HIDES if mask.is_floating_point() else mask == 0


def filling(mask: torch.Tensor) -> float:
    """The number with which it hides a key, to the nearest of the usual ones."""
    if not mask.is_floating_point():
        return 0.0
    least = float(mask.min())
    if least == -math.inf or least == torch.finfo(mask.dtype).min:
        return least
    return -float(10 ** int(math.log10(max(-least, -_HIDES))))
