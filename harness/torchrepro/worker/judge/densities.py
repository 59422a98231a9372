"""The methods of `torch.distributions`, whose formulas can be wrong with right operators."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.distributions import Distribution, Transform, TransformedDistribution, constraints

from torchrepro.worker.backend import isolation
from torchrepro.worker.judge import exact_runs
from torchrepro.worker.judge.compare import magnitudes
from torchrepro.worker.judge.compare.mismatch_report import OutputVerdict
from torchrepro.worker.judge.function_call import RESULT, FunctionCall
from torchrepro.worker.judge.references import placing
from torchrepro.worker.judge.subject import Budget, Perturbation
from torchrepro.worker.judge.subjects.function import FunctionRun, FunctionSubject
from torchrepro.worker.tensors.plain import is_plain
from torchrepro.worker.tensors.trees import map_leaves

DRAWS = ("sample", "rsample")
METHODS = ("log_prob", "cdf", "icdf", "entropy", "mean", "variance", "mode", *DRAWS)
_MODE, _QUANTILE = "mode", "icdf"
_MAY_BE_UNDEFINED, _NOT_NEGATIVE = ("mean", "variance", "mode"), ("variance", "kl_divergence")

_MOST_ELEMENTS = 1 << 18
_MOST_LOST = 0.05
"""Of the result as a whole, or of 1: these are chances, and logarithms of chances."""
_MOST_IMPOSSIBLE, _FEWEST_IMPOSSIBLE = 0.01, 8
"""A rare draw is rounded to an end of its support, however it is made."""


class _NotTorchs(Exception):
    pass


def as_a_function(function: Any, args: Any, kwargs: Any) -> FunctionCall | None:
    """The call as one of tensors alone. None if it is large, or holds code of the program's."""
    tensors: list[torch.Tensor] = []
    try:
        kept = _copied((args, kwargs), placing.once_each(lambda x: tensors.append(x) or x))  # type: ignore[func-returns-value]
    except _NotTorchs:
        return None
    if not all(map(is_plain, tensors)) or sum(e.numel() for e in tensors) > _MOST_ELEMENTS:
        return None

    def run(*given: torch.Tensor) -> Any:
        own = dict(zip(map(id, tensors), given))
        args, kwargs = _copied(kept, lambda x: own[id(x)])
        with isolation.differentiating():  # An exponential family derives its formulas.
            return function(*args, **kwargs)

    named = {f"tensor{at}": each for at, each in enumerate(tensors)}
    return FunctionCall(run, tuple(tensors), {}, named)


def wrong_values(call: FunctionCall, got: torch.Tensor) -> list[OutputVerdict]:
    """NaN or Inf for a number, or an error that decides the result. 16 bits owe only the first."""
    if got.dtype == torch.float64:
        is_small = exact_runs.fits([got, *call.tensors.values()])
        right = exact_runs.run(call).get(RESULT, got) if is_small else got
    else:  # The formulas clamp by their dtype's epsilon, so the reference keeps that dtype.
        subject = FunctionSubject(FunctionRun(call, {RESULT: got}, {}), Budget())
        right = subject.perturbed(Perturbation()).outputs[RESULT].values
    right = right.to(got.device)
    is_wrong = ~got.isfinite() & right.to(got.dtype).isfinite()
    most = _MOST_LOST * max(magnitudes.rms(right), 1.0)
    if got.element_size() > 2 and magnitudes.rms(got - right) > most:
        is_wrong |= (got - right).abs() > most
    return exact_runs.verdicts(RESULT, got, right, is_wrong)


def impossible_values(
    name: str, call: FunctionCall, args: Any, got: torch.Tensor
) -> list[OutputVerdict]:
    """Those that float64 shares. `args` are distributions, and then any value."""
    first, *others = args = _copied(args, torch.Tensor.detach)
    right, is_wrong = torch.zeros_like(got), got.isnan() & (name not in _MAY_BE_UNDEFINED)
    if name in _NOT_NEGATIVE and got.element_size() > 2:
        is_wrong |= got < -_MOST_LOST * max(magnitudes.rms(got.clamp(min=0)), 1.0)
    if name == _MODE and not first.event_shape and got.numel() <= exact_runs.MOST_ELEMENTS:
        with contextlib.suppress(RuntimeError):  # The family lacks a method that this needs.
            right, is_wrong = _likelier(_copied(first, torch.Tensor.double), got.double())
    if not is_wrong.any() or not all(each.isfinite().all() for each in call.tensors.values()):
        return []
    if not all(_is_valid(each) for each in args if isinstance(each, Distribution)):
        return []
    for value in (each for each in others if isinstance(each, torch.Tensor)):
        is_wrong &= (constraints.unit_interval if name == _QUANTILE else first.support).check(value)
    return exact_runs.verdicts(RESULT, got, right, is_wrong)


def _likelier(distribution: Any, mode: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The likeliest of some quantiles, and where that beats the mode. NaN is right at an end."""
    levels = torch.linspace(0.01, 0.99, 33).to(mode).view(-1, *[1] * mode.dim())
    points = distribution.icdf(levels).expand(-1, *mode.shape)
    heights = distribution.log_prob(points)
    top, at = heights.max(0, keepdim=True)
    is_inside = top[0] > heights[[0, -1]].amax(0) + _MOST_LOST
    own = distribution.log_prob(mode)
    is_lower = own.isfinite() & (own < top[0] - _MOST_LOST)
    return points.gather(0, at)[0], is_lower | (is_inside & mode.isnan())


def impossible_draws(distribution: Any, got: torch.Tensor) -> list[OutputVerdict]:
    """Those that are not finite, and many that a family of single numbers itself rules out."""
    own, is_wrong = _copied(distribution, torch.Tensor.detach), ~got.isfinite()
    is_a_family = not own.event_shape and type(own) is not TransformedDistribution
    if is_a_family and got.numel() <= _MOST_ELEMENTS and got.element_size() > 2:
        with contextlib.suppress(RuntimeError):  # The family lacks a method that this needs.
            low, high = (getattr(own.support, f"{e}_bound", torch.nan) for e in ("lower", "upper"))
            is_out = ((got == low) | (got == high)) & ~own.log_prob(got).isfinite()
            is_out |= ~own.support.check(got)
            if is_out.sum() >= max(_MOST_IMPOSSIBLE * got.numel(), _FEWEST_IMPOSSIBLE):
                is_wrong |= is_out
    if not is_wrong.any() or not _is_valid(own):
        return []
    typical = torch.full_like(got, magnitudes.typical(got[~is_wrong]) / 2 or 0.5)
    return exact_runs.verdicts(RESULT, got, typical, is_wrong)


def _is_valid(distribution: Any) -> bool:
    own = vars(distribution)
    rules = [
        (rule, own[name]) for name, rule in distribution.arg_constraints.items() if name in own
    ]
    if not all(torch.as_tensor(x).isfinite().all() for _, x in rules):
        return False
    if any(constraints.is_dependent(rule) or not rule.check(x).all() for rule, x in rules):
        return False
    return all(_is_valid(each) for each in own.values() if isinstance(each, Distribution))


def _copied(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """With no cached form of a parameter, which is part of the formula, and no validation."""
    copies: dict[int, Any] = {}

    def copied(each: Any) -> Any:
        if isinstance(each, torch.Tensor):
            return change(each)
        if not isinstance(each, (Distribution, Transform)):
            return None if isinstance(each, weakref.ref) else each
        if not type(each).__module__.startswith("torch.distributions."):
            raise _NotTorchs
        if id(each) in copies:  # A transform and its inverse hold each other.
            return copies[id(each)]
        own = {**vars(each), "_validate_args": False}
        for name in ("probs", "logits") if "_param" in own else ():
            if own.get(name) is not own["_param"]:
                own.pop(name, None)
        copy = copies[id(each)] = object.__new__(type(each))
        vars(copy).update(map_leaves(copied, own))
        return copy

    return map_leaves(copied, value)
