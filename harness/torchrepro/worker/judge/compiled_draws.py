"""A compiled graph draws other numbers than eager code, but its two passes must share theirs.

It takes no float64, so its results are differenced along its gradient, with its draws repeated.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchrepro.worker.backend import flags, isolation
from torchrepro.worker.judge.function_call import floats_in, results_in, upstream_for
from torchrepro.worker.judge.references import placing
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.plain import is_plain
from torchrepro.worker.tensors.trees import tensors_in

_MOST_ELEMENTS = 1 << 22
_STEPS = (1e-3, 4e-3)
"""Of the arguments' size. In float32, two that agree have met neither rounding nor a jump."""
_AGREES, _DIFFERS = 0.01, 0.04
"""Another mask of a dropout of 0.1 takes a tenth off the slope."""


def wrong_slope(compiled: Callable[..., Any], eager: Any, args: Sequence[Any]) -> float | None:
    """As a share of what the gradient claims. None unless eager's is right: it may detach."""
    tensors = tensors_in(args)
    dtypes = {each.dtype for each in tensors if each.requires_grad}
    if not (dtypes and dtypes <= {torch.float32, torch.float64} and all(map(is_plain, tensors))):
        return None
    device = placing.device_among(tensors)
    is_large = sum(each.numel() for each in tensors) > _MOST_ELEMENTS
    if is_large or flags.autocast(device.type) or flags.are_generators_held():
        return None
    with isolation.isolated(), isolation.differentiating():
        first, second = _slopes(compiled, args, device)
        if not (abs(first - second) < _AGREES and abs(first - 1) > _DIFFERS):
            return None
        return first if all(abs(e - 1) < _AGREES for e in _slopes(eager, args, device)) else None


def _slopes(graph: Any, args: Sequence[Any], device: torch.device) -> list[float]:
    places = [at for at, e in enumerate(args) if isinstance(e, torch.Tensor) and e.requires_grad]

    def run(moves: Sequence[Any] = (), step: float = 0.0) -> tuple[torch.Tensor, list[Any]]:
        copy = storages.copier(tensors_in(args))
        own = [copy(e.detach()) if isinstance(e, torch.Tensor) else e for e in args]
        for at, move in zip(places, moves):
            own[at].add_(move, alpha=step)
        leaves = [own[at].requires_grad_() for at in places]
        with isolation.same_generators(device):
            ends = [each for each in floats_in(results_in(graph(*own))) if each.requires_grad]
        terms = ((e.double() * upstream_for(at, e.detach())).sum() for at, e in enumerate(ends))
        return sum(terms, torch.zeros((), device=device)), leaves

    total, leaves = run()
    with isolation.same_generators(device):
        torch.rand(1, device=device)  # As in the program, the forward pass has moved the generator.
        found = torch.autograd.grad(total, leaves, materialize_grads=True)
    length, size = (sum(float(e.detach().square().sum()) for e in each) for each in (found, leaves))
    if not length * size:
        return [1.0, 1.0]
    steps = [each * (size / length) ** 0.5 for each in _STEPS]
    return [
        float((run(found, e)[0] - run(found, -e)[0]).detach()) / (2 * e * length) for e in steps
    ]
