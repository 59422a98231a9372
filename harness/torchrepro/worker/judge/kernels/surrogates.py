"""Recognising a backward pass that is, on purpose, not its forward's derivative."""

from __future__ import annotations

import torch

from torchrepro.worker.judge.compare import magnitudes
from torchrepro.worker.judge.function_call import floats_in
from torchrepro.worker.judge.kernels import derivative
from torchrepro.worker.judge.kernels.kernel_call import KernelCall, Run
from torchrepro.worker.judge.subject import GRADIENT
from torchrepro.worker.tensors import storages

CLIPPING = "clipping"
_SAMPLE = 4096
_FEWER_LEVELS = 4
_ROUNDING = 0.3
"""How far a quantiser moves its input at most, as a whole. ReLU and its kin move it by 0.7."""
_FEWEST_TURNS = 6
"""A smooth function that is near its input crosses it once or twice."""
_SAME = 0.02
"""Several roundings of bfloat16."""


def of(kernel: KernelCall, base: Run) -> str | None:
    """Its forward pass changes nothing or only rounds, so its derivative would be of no use.

    That is asked of other values too, since a cube changes nothing in a tensor of ones.
    """
    kinds = [_of_one(kernel, base, at) for at, each in kernel.call.upstream.items() if each.any()]
    return kinds[0] if kinds and all(kinds) else None


def _of_one(kernel: KernelCall, base: Run, place: int) -> str | None:
    upstream = kernel.call.upstream[place]
    for name in kernel.call.differentiated:
        x, y = kernel.tensors[name], floats_in(base.results)[place]
        if x.shape != y.shape:
            continue
        gradient = base.results[GRADIENT + name]
        factor, is_same = _factor(gradient, upstream), storages.is_equal(x.to(y.dtype), y)
        x = derivative.nudged(-x - 0.3 if is_same else x)
        y = floats_in(kernel.with_upstream({}).run({name: x}).results)[place]
        if storages.is_equal(x.to(y.dtype), y):
            if factor is None:
                return CLIPPING if (gradient.abs() <= upstream.abs()).all() else "its own"
            return "reversal" if factor < 0 else "scaling" if factor != 1 else "its own"
        is_near = magnitudes.rms(y - x) <= _ROUNDING * magnitudes.rms(x)
        if _has_few_levels(x, y) or (is_near and factor == 1 and _is_rough(x, y)):
            return "straight-through"
    return None


def _factor(gradient: torch.Tensor, upstream: torch.Tensor) -> float | None:
    """By which the upstream gradient is multiplied, wherever it is not masked."""
    ratios = (gradient.double() / upstream)[(gradient != 0) & (upstream != 0)]
    if not len(ratios):
        return 0.0
    factor = ratios.median().item()
    return factor if (ratios - factor).abs().max() <= _SAME * abs(factor) else None


def _has_few_levels(x: torch.Tensor, y: torch.Tensor) -> bool:
    """As a whole, or in a row that has a scale of its own."""
    for count in (_SAMPLE, *x.shape[-1:]):
        given, made = (each.reshape(-1)[:count].float() for each in (x, y))
        levels, values = (len(each[made != 0].unique()) for each in (made, given))
        is_whole = torch.equal(made, made.round()) and not torch.equal(given, given.round())
        if levels and (levels * _FEWER_LEVELS <= values or is_whole):
            return True
    return False


def _is_rough(x: torch.Tensor, y: torch.Tensor) -> bool:
    """Whether what it adds changes sign from one value to the next, as a rounding does."""
    given, made = (each.reshape(-1)[:_SAMPLE].double() for each in (x, y))
    added = (made - given)[given.argsort()]
    signs = added[added.abs() > added.abs().mean() / 2].sign()
    return int(signs.diff().count_nonzero()) >= _FEWEST_TURNS
