"""Finite differences in float64 of a function that draws, and of a function's own gradient."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from torchrepro.shared.messages.outcomes import FaultKind
from torchrepro.worker.backend import flags, isolation
from torchrepro.worker.judge import finite_differences
from torchrepro.worker.judge.compare.mismatch_report import OutputVerdict, broken
from torchrepro.worker.judge.function_call import FunctionCall, floats_in, results_in, upstream_for
from torchrepro.worker.judge.references import placing
from torchrepro.worker.judge.subject import GRADIENT
from torchrepro.worker.tensors.trees import tensors_in

Oracle = Callable[[FunctionCall], list[OutputVerdict]]


def with_the_same_draws(call: FunctionCall) -> list[OutputVerdict]:
    def repeating(*args: Any, **kwargs: Any) -> Any:
        with isolation.same_generators(call.device):
            return call.function(*args, **kwargs)

    before = _wide(call, repeating)
    return finite_differences.wrong_gradients(before, _run(before))


def of_second_order(call: FunctionCall) -> list[OutputVerdict]:
    """A NaN counts where the gradient itself is finite and does not jump."""
    learns = [each.requires_grad for each in tensors_in((call.args, call.kwargs))]

    def gradient(*args: Any, **kwargs: Any) -> Any:
        given = tensors_in((args, kwargs))
        leaves = [each.requires_grad_() for each, does in zip(given, learns) if does]
        with isolation.differentiating(), isolation.same_generators(call.device):
            ends = floats_in(results_in(call.function(*args, **kwargs)))
            ends = [each for each in ends if each.requires_grad]
            upstream = [upstream_for(at, each.detach()) for at, each in enumerate(ends)]
            return torch.autograd.grad(ends, leaves, upstream, create_graph=True, allow_unused=True)

    before = _wide(call, gradient)
    results = _run(before)
    names = [name for name in before.differentiated if GRADIENT + name in results]
    lost = [name for name in names if results[GRADIENT + name].isnan().any()]
    if lost and finite_differences.is_smooth(before, results):
        return [broken(GRADIENT + name, FaultKind.NAN, "it is smooth there") for name in lost]
    return finite_differences.wrong_gradients(before, results)


def _wide(call: FunctionCall, function: Callable[..., Any]) -> FunctionCall:
    learning = tuple(name for name, each in call.tensors.items() if each.requires_grad)
    wide = call.copy(lambda each: placing.wide(each.detach(), each.device))
    return replace(wide, function=function, differentiated=learning, draw_upstream=upstream_for)


def _run(before: FunctionCall) -> dict[str, torch.Tensor]:
    """It leaves the upstream gradients that it drew in `before`."""
    copy = before.copy(torch.clone)
    with flags.plain_kernels():
        results = copy.run()
    before.upstream.update(copy.upstream)
    return results
