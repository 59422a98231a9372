"""A function's gradient through its draws, of second order, and where its formula loses it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch.autograd import forward_ad

from torchrepro.shared.messages.outcomes import FaultKind
from torchrepro.worker.backend import flags, isolation
from torchrepro.worker.judge import exact_runs, finite_differences
from torchrepro.worker.judge.compare.mismatch_report import OutputVerdict, broken
from torchrepro.worker.judge.function_call import (
    FunctionCall,
    Upstream,
    floats_in,
    results_in,
    upstream_for,
)
from torchrepro.worker.judge.references import placing
from torchrepro.worker.judge.subject import GRADIENT, Named
from torchrepro.worker.tensors.trees import tensors_in


def with_the_same_draws(call: FunctionCall) -> list[OutputVerdict]:
    def repeating(*args: Any, **kwargs: Any) -> Any:
        with isolation.same_generators(call.device):
            return call.function(*args, **kwargs)

    before = _wide(replace(call, function=repeating))
    is_alone = not flags.are_generators_held()
    return finite_differences.wrong_gradients(before, _run(before)) if is_alone else []


def of_second_order(call: FunctionCall) -> list[OutputVerdict]:
    before = _wide(_gradient_of(call, upstream_for))
    results = _run(before)
    return _needless_nans(before, results) or finite_differences.wrong_gradients(before, results)


def of_tangents(call: FunctionCall) -> list[OutputVerdict]:
    """Forward mode is wrong where finite differences and the backward pass agree against it."""
    tangents = {name: forward_ad.unpack_dual(each).tangent for name, each in call.tensors.items()}
    moves = {
        name: placing.wide(e.detach(), e.device) for name, e in tangents.items() if e is not None
    }
    before = replace(_wide(call), differentiated=tuple(moves))
    results = _run(before)
    if not all(GRADIENT + name in results for name in moves) or not before.upstream:
        return []
    by_id = {id(before.tensors[name]): each for name, each in moves.items()}
    dual = before.copy(lambda x: forward_ad.make_dual(x, by_id[id(x)]) if id(x) in by_id else x)
    ends = floats_in(dual.forward())
    claims = {at: forward_ad.unpack_dual(ends[at]).tangent for at in before.upstream}
    return finite_differences.wrong_tangents(before, results, moves, claims)


def lost(call: FunctionCall, upstream: torch.Tensor, order: int) -> list[OutputVerdict]:
    """In its own dtype and under the program's upstream gradient, against exact arithmetic."""
    if order == 2:
        call = _gradient_of(call, lambda _, end: upstream.to(end))
        call = replace(_learning(call), draw_upstream=upstream_for)
    else:
        call = replace(_learning(call), upstream={0: upstream})
    results = _run(call)
    got = {name: each for name, each in results.items() if name.startswith(GRADIENT)}
    has_nan = any(each.isnan().any() for each in got.values())
    given = [upstream, *(each for name, each in results.items() if name not in got)]
    if has_nan and not all(each.isfinite().all() for each in given):
        return []  # It only passes on an overflow that came before.
    if (found := exact_runs.wrong_elements(call, got)) or order == 2 or not has_nan:
        return found
    before = _wide(call)
    return _needless_nans(before, _run(before))


def shown_in(gradient: torch.Tensor, found: list[OutputVerdict]) -> list[OutputVerdict]:
    """Those whose wrong numbers stand in a gradient that lies further back."""

    def shows(got: torch.Tensor, right: torch.Tensor) -> bool:
        if not (got.numel() and got.isfinite().all()):
            return not gradient.isfinite().all()
        if gradient.numel() != got.numel():
            return not gradient.any() and not got.any()
        return bool(((gradient.cpu().reshape(got.shape) == got) & (got != right)).any())

    return [each for each in found if shows(each.comparison.got, each.comparison.right)]


def _needless_nans(before: FunctionCall, results: Named) -> list[OutputVerdict]:
    """A NaN counts where the function itself is finite, and has no kink."""
    names = [GRADIENT + name for name in before.differentiated]
    names = [name for name in names if name in results and results[name].isnan().any()]
    if not names or exact_runs.is_given_a_nan(before):
        return []
    if not finite_differences.is_smooth(before, results):
        return []
    return [broken(name, FaultKind.NAN, "it is smooth there") for name in names]


def _gradient_of(call: FunctionCall, draw: Upstream) -> FunctionCall:
    learns = [each.requires_grad for each in tensors_in((call.args, call.kwargs))]

    def gradient(*args: Any, **kwargs: Any) -> Any:
        given = tensors_in((args, kwargs))
        leaves = [each.requires_grad_() for each, does in zip(given, learns) if does]
        with isolation.differentiating(), isolation.same_generators(call.device):
            ends = floats_in(results_in(call.function(*args, **kwargs)))
            ends = [each for each in ends if each.requires_grad]
            upstream = [draw(at, each.detach()) for at, each in enumerate(ends)]
            return torch.autograd.grad(ends, leaves, upstream, create_graph=True, allow_unused=True)

    return replace(call, function=gradient)


def _learning(call: FunctionCall) -> FunctionCall:
    return replace(
        call, differentiated=tuple(k for k, v in call.tensors.items() if v.requires_grad)
    )


def _wide(call: FunctionCall) -> FunctionCall:
    wide = _learning(call).copy(lambda each: placing.wide(each.detach(), each.device))
    return replace(wide, draw_upstream=upstream_for)


def _run(before: FunctionCall) -> dict[str, torch.Tensor]:
    """It leaves the upstream gradients that it drew in `before`."""
    copy = before.copy(lambda each: each.detach().clone())
    try:
        with flags.plain_kernels():
            results = copy.run()
    except RuntimeError as error:  # torch has no such derivative, so no program can take it.
        if placing.is_lack_of_memory(error):
            raise
        return {}
    before.upstream.update(copy.upstream)
    return results
