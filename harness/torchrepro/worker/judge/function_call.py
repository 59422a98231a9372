"""A function with its live arguments, which can be run with its gradient, and copied."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from torchrepro.worker.backend import isolation
from torchrepro.worker.cases import outputs
from torchrepro.worker.cases.make import Make
from torchrepro.worker.judge.compare import precision
from torchrepro.worker.judge.references import placing
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.trees import map_leaves, named_tensors

Change = Callable[[torch.Tensor], torch.Tensor]
Upstream = Callable[[int, torch.Tensor], torch.Tensor]

RESULT = "output"
"""Starts the name of each tensor that a function returns."""


@dataclass(frozen=True)
class FunctionCall:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    tensors: Mapping[str, torch.Tensor]
    """Each tensor among the arguments, once."""
    autocast: str | None = None
    differentiated: tuple[str, ...] = ()
    is_in_place: bool = False
    draw_upstream: Upstream | None = None
    """Gives the gradient for a floating-point result, by its number among those."""
    upstream: dict[int, torch.Tensor] = field(default_factory=dict)
    """What `draw_upstream` gave in the first run."""

    @property
    def device(self) -> torch.device:
        return placing.device_among(self.tensors.values())

    def copy(self, change: Change, other: Callable[[Any], Any] = lambda each: each) -> FunctionCall:
        """`change` makes each tensor's copy, and `other` gets every other argument."""
        once = placing.once_each(change)
        args, kwargs = map_leaves(
            lambda each: once(each) if isinstance(each, torch.Tensor) else other(each),
            (tuple(self.args), dict(self.kwargs)),
        )
        return replace(
            self,
            args=args,
            kwargs=kwargs,
            tensors={name: once(each) for name, each in self.tensors.items()},
            upstream={place: change(each) for place, each in self.upstream.items()},
        )

    def copy_as_laid_out(self) -> FunctionCall:
        return self.copy(storages.copier([*self.tensors.values(), *self.upstream.values()]))

    def run(self) -> dict[str, torch.Tensor]:
        """Its results, and the gradients as `grad_NAME`."""
        if not self.differentiated:
            return self.forward()
        with isolation.differentiating():
            leaves = {name: self._leaf(self.tensors[name]) for name in self.differentiated}
            results = self.forward()
            return {**results, **self._gradients(results, leaves)}

    def forward(self) -> dict[str, torch.Tensor]:
        with contextlib.ExitStack() as undo:
            if self.autocast:
                dtype = getattr(torch, self.autocast)
                undo.enter_context(torch.autocast(self.device.type, dtype, cache_enabled=False))
            return results_in(self.function(*self.args, **self.kwargs))

    def _leaf(self, tensor: torch.Tensor) -> torch.Tensor:
        if not self.is_in_place or tensor is not next(iter(self.tensors.values())):
            return tensor.requires_grad_()
        leaf = tensor.detach().clone().requires_grad_()
        tensor.requires_grad_(False).copy_(leaf)  # Autograd refuses to change a leaf in place.
        return leaf

    def _gradients(
        self, results: Mapping[str, torch.Tensor], leaves: Mapping[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        ends, given = [], []
        for place, result in enumerate(floats_in(results)):
            if result.requires_grad and place not in self.upstream and self.draw_upstream:
                with torch.no_grad():
                    self.upstream[place] = self.draw_upstream(place, result)
            if result.requires_grad and place in self.upstream:
                ends.append(result)
                given.append(self.upstream[place].to(result.device, result.dtype))
        if not ends:
            return {}
        # A compiled backward pass is built in its first run, and could else never be retained.
        found = torch.autograd.grad(ends, list(leaves.values()), given, True, allow_unused=True)
        return {f"grad_{name}": each for name, each in zip(leaves, found) if each is not None}


def upstream_for(place: int, result: torch.Tensor) -> torch.Tensor:
    """Each result gets other values, or a backward pass that mixes two of them up would pass."""
    return Make(seed=place).cotangent(result)


def results_in(returned: Any) -> dict[str, torch.Tensor]:
    return {name: outputs.dense(each) for name, each in named_tensors(RESULT, returned)}


def floats_in(results: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
    return [each for each in results.values() if precision.is_float(each.dtype)]
