"""Replaying a step's ReLU and max-pool choices in the reference.

An input within rounding of a kink, or two equal candidates in a pool, can fall either way, and
the gradients then differ by far more than rounding. Only such near-ties are replayed: a choice
that is plainly wrong stays wrong.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import functional as F

from torchrepro.worker.judge.verdict import rms

Choices = list[tuple[Any, torch.Tensor]]

_KINKS: dict[Any, tuple[float, ...]] = {
    **dict.fromkeys(
        [F.relu, torch.relu, torch.relu_, torch.Tensor.relu, torch.Tensor.relu_], (0.0,)
    ),
    **dict.fromkeys([F.leaky_relu, F.leaky_relu_, F.prelu, torch.abs, torch.Tensor.abs], (0.0,)),
    F.relu6: (0.0, 6.0),
    F.hardtanh: (-1.0, 1.0),
    F.hardswish: (-3.0, 3.0),
    F.hardsigmoid: (-3.0, 3.0),
}
_POOLS: dict[Any, tuple[int, Any]] = {
    getattr(F, f"{kind}{rank}d"): (rank, getattr(F, f"{kind}{rank}d_with_indices"))
    for kind in ("max_pool", "adaptive_max_pool")
    for rank in (1, 2, 3)
}

# Before torch 1.13 there is nothing to replay with, and entering a `ChoiceRecorder` raises.
FunctionMode: Any = getattr(torch.overrides, "TorchFunctionMode", object)


def _chooses(func: Any, args: tuple[Any, ...]) -> bool:
    """Values are continuous across a tie, so only calls that will be differentiated matter."""
    listed = func in _KINKS or func in _POOLS
    return listed and bool(args) and args[0].requires_grad and torch.is_grad_enabled()


class ChoiceRecorder(FunctionMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.choices: Choices = []

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _chooses(func, args):
            chosen = args[0].detach()
            if func in _POOLS:
                chosen = _POOLS[func][1](chosen, *args[1:], **kwargs)[1]
            self.choices.append((func, chosen.to("cpu", copy=True)))
        return func(*args, **kwargs)


class Replayer(FunctionMode):  # type: ignore[misc]
    def __init__(self, choices: Choices, nearness: float) -> None:
        super().__init__()
        self.flipped = 0
        self._choices = iter(choices)
        self._nearness = nearness

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _chooses(func, args):
            recorded_func, chosen = next(self._choices, (None, args[0]))
            if recorded_func is func:
                replay = self._pool if func in _POOLS else self._kink
                return replay(func, chosen.to(args[0].device), args, kwargs)
        return func(*args, **kwargs)

    def _kink(self, func: Any, seen: torch.Tensor, args: Any, kwargs: Mapping[str, Any]) -> Any:
        x = args[0]
        if seen.shape != x.shape:
            return func(*args, **kwargs)
        here, seen = x.detach(), seen.to(x.dtype)
        kinks = _KINKS[func]
        if func is F.hardtanh:
            kinks = (kwargs.get("min_val", -1.0), kwargs.get("max_val", 1.0))
        flipped = torch.zeros_like(here, dtype=torch.bool)
        for kink in kinks:
            flipped |= torch.sign(here - kink) != torch.sign(seen - kink)
        flipped &= (here - seen).abs() <= self._nearness * (here.abs() + rms(here))
        self.flipped += int(flipped.sum())
        # `x - here` is zero with x's gradient, so these elements get exactly the value seen.
        moved = torch.where(flipped, seen + (x - here), x)
        in_place = kwargs.get("inplace") or func.__name__.endswith("_")
        return func(x.copy_(moved) if in_place else moved, *args[1:], **kwargs)

    def _pool(self, func: Any, seen: torch.Tensor, args: Any, kwargs: Mapping[str, Any]) -> Any:
        rank, with_indices = _POOLS[func]
        x = args[0]
        best, own = with_indices(x.detach(), *args[1:], **kwargs)
        if seen.shape != own.shape:
            return func(*args, **kwargs)

        def pick(source: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
            return source.flatten(-rank).gather(-1, indices.flatten(-rank)).view(indices.shape)

        gap = best - pick(x.detach(), seen)
        flipped = (seen != own) & (gap.abs() <= self._nearness * (best.abs() + rms(best)))
        self.flipped += int(flipped.sum())
        return pick(x, torch.where(flipped, seen, own))
