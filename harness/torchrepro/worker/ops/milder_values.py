"""Other inputs for a function whose gradient is left open at the program's own.

A function's gradient is judged under a made-up upstream gradient, which also reaches rows that the
program's never does. Its backward kernels are still judged under the real one.
"""

from __future__ import annotations

import math

import torch

from torchrepro.shared.operators.table import traits_of
from torchrepro.shared.operators.traits import Family
from torchrepro.worker.judge.function_call import FunctionCall
from torchrepro.worker.ops import functions
from torchrepro.worker.tensors import masks

_MILD_MASK = -1e3
"""It still hides a key, and leaves room in float32 for the logarithm of a row's sum."""


def of(call: FunctionCall) -> FunctionCall | None:
    traits = traits_of(functions.path_of(call.function) or "")
    if traits.picks_unseen:
        first = next(iter(call.tensors.values()))
        return call.copy(lambda each: _untied(each) if each is first else each)
    given = (each for name, each in call.tensors.items() if name.endswith("mask"))
    harsh = [e for e in given if e.is_floating_point() and (masks.hidden(e) & e.isfinite()).any()]
    if traits.family is not Family.ATTENTION or not harsh:
        return None
    return call.copy(lambda each: _softened(each) if any(each is e for e in harsh) else each)


def _softened(mask: torch.Tensor) -> torch.Tensor:
    return torch.where(mask == -math.inf, mask, mask.clamp(min=_MILD_MASK))


def _untied(x: torch.Tensor) -> torch.Tensor:
    order = torch.randperm(x.numel(), generator=torch.Generator().manual_seed(0), device="cpu")
    return x + order.view(x.shape).to(x) * ((x.abs() + 1) / x.numel())
