"""Recognising a backward pass that is, on purpose, not its forward's derivative."""

from __future__ import annotations

import torch

from torchrepro.worker.judge.compare import magnitudes
from torchrepro.worker.judge.function_call import floats_in
from torchrepro.worker.judge.kernels import derivative
from torchrepro.worker.judge.kernels.kernel_call import KernelCall, Run
from torchrepro.worker.judge.subject import GRADIENT
from torchrepro.worker.tensors import storages

CLIPPING, _STRAIGHT_THROUGH = "clipping", "straight-through"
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
    given = {at: each for at, each in kernel.call.upstream.items() if each.any()}
    kinds = {at: _of_one(kernel, base, at) for at in given}
    if kinds and all(kinds.values()):
        return next(iter(kinds.values()))
    # A neuron's spikes feed back into its smooth results, unlike a mask that is only returned.
    for at in (at for at, each in kinds.items() if each == _STRAIGHT_THROUGH):
        results = kernel.with_upstream({at: given[at]}).run().results
        if any(each.any() for name, each in results.items() if name.startswith(GRADIENT)):
            return _STRAIGHT_THROUGH
    return None


def _of_one(kernel: KernelCall, base: Run, place: int) -> str | None:
    upstream, y = kernel.call.upstream[place], floats_in(base.results)[place]
    forward = kernel.with_upstream({})
    for name, x in kernel.call.tensors.items():
        if x.shape != y.shape or not x.is_floating_point():
            continue
        gradient = base.results.get(GRADIENT + name)
        factor = None if gradient is None else _factor(gradient, upstream)
        is_same = storages.is_equal(x.to(y.dtype), y)
        probes = [derivative.nudged(-x - 0.3 if is_same else x)]
        # The program's values may all lie on one step, or all between two bounds.
        probes += [_spread(x)] if factor == 1 else []
        pairs = [(each, floats_in(forward.run({name: each}).results)[place]) for each in probes]
        if all(storages.is_equal(x.to(y.dtype), y) for x, y in pairs):
            if factor is None:
                is_clipped = gradient is not None and (gradient.abs() <= upstream.abs()).all()
                return CLIPPING if is_clipped else "its own"
            return "reversal" if factor < 0 else "scaling" if factor != 1 else "its own"
        if gradient is not None and any(_quantises(x, y, factor) for x, y in pairs):
            return _STRAIGHT_THROUGH
        if gradient is not None and _leaks_past_a_bound(kernel, name, place, y, gradient):
            return "a soft bound"
    return None


def _leaks_past_a_bound(
    kernel: KernelCall, name: str, place: int, y: torch.Tensor, gradient: torch.Tensor
) -> bool:
    """A clamp that lets a part of the gradient by. A forgotten mask would let all of it by."""
    x, upstream = kernel.tensors[name].to(y.dtype), kernel.call.upstream[place]
    is_open = x == y
    if is_open.all() or not torch.equal(x.clamp(y.min(), y.max()), y):
        return False
    turned = kernel.with_upstream({**kernel.call.upstream, place: -upstream}).run()
    got = torch.stack([gradient, -turned.results[GRADIENT + name]])
    is_whole, is_part = got == upstream, (got.abs() <= upstream.abs()) & (got * upstream >= 0)
    return bool(is_whole[:, is_open].all() and is_part.all() and not is_whole.all())


def _spread(x: torch.Tensor) -> torch.Tensor:
    reach = 4 * max(derivative.movable(x).max().item(), 1)
    return torch.linspace(-reach, reach, x.numel(), device=x.device).view(x.shape).to(x.dtype)


def _quantises(x: torch.Tensor, y: torch.Tensor, factor: float | None) -> bool:
    """It rounds, or it clamps on both sides as a quantiser does. ReLU has only one bound."""
    is_near = magnitudes.rms(y - x) <= _ROUNDING * magnitudes.rms(x)
    low, high = y.min(), y.max()
    is_clamped = x.min() < low and x.max() > high and torch.equal(x.to(y.dtype).clamp(low, high), y)
    return _has_few_levels(x, y) or (factor == 1 and (is_clamped or (is_near and _is_rough(x, y))))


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
