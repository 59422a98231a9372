"""How much a step amplifies honest rounding, measured on its reference.

The limits fit a few layers. Twenty TF32 convolutions with batch norms between them pass the
limit with every kernel right, so the reference is run with its products rounded the same way.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch
from torch.nn import functional as F

from torchrepro.worker.judge.ties import FunctionMode
from torchrepro.worker.judge.verdict import WORST_FACTOR, Finding

BITS = {"tf32": 11, "float16": 11, "bfloat16": 8}

_MARGIN = 2.5
_MOST_OVERALL = 0.15
_MOST_WORST = 0.75
_CONVOLUTIONS = {getattr(F, f"conv{kind}{n}d") for kind in ("", "_transpose") for n in (1, 2, 3)}
_PRODUCTS = {F.linear, torch.matmul, torch.bmm, torch.Tensor.matmul, torch.Tensor.__matmul__}
_BETWEEN = {F.batch_norm, F.hardswish, F.hardsigmoid, F.silu, F.gelu, F.adaptive_avg_pool2d}


class _Round(torch.autograd.Function):
    """Rounds a float64 value, its gradient, or both. 0 bits leaves one as it is."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, bits: int, gradient_bits: int) -> torch.Tensor:
        context.gradient_bits = gradient_bits
        if not bits:
            return x.clone()
        split = x * (2.0 ** (53 - bits) + 1)  # Veltkamp's splitting.
        return torch.where(torch.isfinite(split), split - (split - x), x)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        return _Round.apply(gradient, context.gradient_bits, 0), None, None


class Rounder(FunctionMode):  # type: ignore[misc]
    """TF32 rounds what goes into a convolution. The 16-bit types round what each layer gives."""

    def __init__(self, precision: str) -> None:
        super().__init__()
        self._bits = BITS[precision]
        self._stored = 0 if precision == "tf32" else self._bits
        self._functions = _CONVOLUTIONS if precision == "tf32" else _CONVOLUTIONS | _PRODUCTS

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._stored and func in _BETWEEN and args and args[0].dtype == torch.float64:
            return _Round.apply(func(*args, **(kwargs or {})), self._stored, self._stored)
        if func not in self._functions or len(args) < 2 or args[0].dtype != torch.float64:
            return func(*args, **(kwargs or {}))
        factors = [_Round.apply(each, self._bits, self._stored) for each in args[:2]]
        return _Round.apply(func(*factors, *args[2:], **(kwargs or {})), self._stored, self._bits)


def excused(found: Finding, honest: Finding, elements: int) -> Finding:
    """`found` without its fault, if honest rounding does about as much to that output.

    Rounding scatters values but hardly scales them, so the usual limit still holds for a gain.
    """
    overall = max(found.limit, min(_MARGIN * honest.overall, _MOST_OVERALL))
    worst = max(WORST_FACTOR * found.limit, min(_MARGIN * honest.worst, _MOST_WORST))
    gain = max(found.limit, _MARGIN * abs(honest.gain), overall / math.sqrt(max(elements, 1)))
    within = found.overall <= overall and found.worst <= worst and abs(found.gain) <= gain
    if found.limit and found.is_drift and within:
        return dataclasses.replace(found, limit=overall, fault=None, detail=None)
    return found
