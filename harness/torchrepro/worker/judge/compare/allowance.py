"""How far each element of an output may lie from its right value. Pure functions of tensors."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from torchrepro.shared.operators.formats import FORMATS
from torchrepro.worker.judge.compare import magnitudes
from torchrepro.worker.judge.compare.magnitudes import Window

WORST_FACTOR = 5
"""Under a fixed limit, how many times that limit a single element may be off by."""

_MEAN_ERRORS = 9.0
"""About seven standard deviations."""
_MEAN_SPREADS = 2.2
_MANY_LANES = 8
_RESIDUE = 2.0
"""Values within this many errors of zero are what an earlier rounding left, as of a centred input's
mean. The same rounding again undoes it, which looks like a scaling."""


@dataclass(frozen=True)
class Allowance:
    of: Callable[[torch.Tensor, Window], torch.Tensor]
    """The error allowed to each element in a window, given the magnitudes of its right values."""
    mean: float = math.inf
    """The share of their allowances that the elements may use on average."""
    gain: float = math.inf
    """The limit on the part of the error that is a plain scaling."""
    overall: float = math.inf
    lost: float = 1.0
    """The share of elements that may be off by over half their own size."""
    zero: float = -1.0
    """Right values up to this size have cancelled, and so have no size of their own to lose."""


def last_places(stored: str) -> Allowance:
    """What merely storing the right values costs, twice over."""
    return Allowance(lambda size, _: _of_storing(size, stored, 2))


def fixed(right: torch.Tensor, before: torch.Tensor | None, limit: float, stored: str) -> Allowance:
    """A limit relative to each element's size, or its update's, plus the typical size."""
    update = right if before is None or not right.is_floating_point() else right - before
    floor = magnitudes.typical(update)
    most = WORST_FACTOR * limit

    def of(size: torch.Tensor, window: Window) -> torch.Tensor:
        if before is None:
            return (size * most).add_(most * floor + FORMATS[stored].underflow)
        change = magnitudes.finite_size(update[window].to(size))
        return change.add_(floor).mul_(most).add_(_of_storing(size, stored, 4))

    # An error of `limit` overall uses about a twelfth of these allowances.
    return Allowance(of, mean=0.08 if before is None and right.numel() > 1 else 0.5)


def for_quick_pass(
    right: torch.Tensor, before: torch.Tensor | None, limit: float, stored: str, *, cancels: bool
) -> Allowance:
    """A fixed limit that no tiny element can hide under.

    Of values that scatter round zero, about one in `1 / limit` is smaller than its own error.
    More than that may be a fault, and only a measurement can tell.
    """
    zero = magnitudes.TRUE_ZERO * magnitudes.typical(right) if cancels else -1.0
    return replace(fixed(right, before, limit, stored), lost=2 * limit, zero=zero)


def declared(limit: float, scale: float, *, overall: bool = True) -> Allowance:
    """A case's own `Tolerance`, which is relative to the output's root mean square."""
    return Allowance(
        lambda size, _: (size + scale).mul_(WORST_FACTOR * limit),
        overall=limit if overall else math.inf,
    )


def measured(
    right: torch.Tensor, lanes: Sequence[torch.Tensor], stored: str, coarsest: str
) -> Allowance:
    """From the spread of `lanes`, which are runs with simulated rounding."""
    if not lanes:
        return last_places(stored)
    errors = torch.stack([_error(lane, right) for lane in lanes])
    sizes = errors.abs()
    allowed = sizes.mean(0).mul_(_MEAN_ERRORS)
    doubt = 1.0
    if len(lanes) < _MANY_LANES:
        # A few lanes say little of one element, but much of all that are of its size.
        allowed = torch.maximum(allowed, 2 * _largest_of_like_size(right, sizes.amax(0)))
        doubt = min(1 + 8 / max(right.numel(), 1), 3.0)
    storing = _of_storing(magnitudes.finite_size(right), stored, 1)
    allowed = allowed.mul_(doubt).add_(storing, alpha=2)

    def of(size: torch.Tensor, window: Window) -> torch.Tensor:
        return allowed[window].to(size)

    shares = sizes.clamp_(min=storing / 4).div_(allowed).nan_to_num_(0.0).reshape(len(lanes), -1)
    # An exact zero has no error, though its allowance is not quite zero.
    means = shares.mul_(((right != 0) | (allowed > 2 * storing)).reshape(-1)).mean(1).tolist()
    if not right.numel() or not max(means):
        return Allowance(of)
    # Errors that share one cause rise and fall together, and the lanes show by how much.
    mean = (_MEAN_SPREADS * statistics.fmean(means) + 6 * statistics.pstdev(means)) * doubt
    weights = (right / allowed).nan_to_num_(0.0, 0.0, 0.0)
    errors = errors.div_(allowed).nan_to_num_(0.0, 0.0, 0.0)
    if magnitudes.rms(weights) <= _RESIDUE * magnitudes.rms(errors):
        return Allowance(of, mean)
    gains = [gain(each, weights) for each in errors]
    usual_gain = statistics.fmean(abs(along) / (weight or 1) for along, weight in gains)
    return Allowance(of, mean, max(_MEAN_ERRORS * doubt * usual_gain, FORMATS[coarsest].limit / 2))


def stretched(usual: Allowance, right: torch.Tensor, lanes: Sequence[torch.Tensor]) -> Allowance:
    """`usual`, or as far as any of `lanes` went, which are runs with far more rounding.

    An element beside a kink or a pole can jump, though no lane of the usual strength did.
    """
    if not lanes:
        return usual
    reach = torch.stack([_error(lane, right).abs_() for lane in lanes]).amax(0).mul_(1.1)
    return Allowance(lambda size, w: torch.maximum(usual.of(size, w), reach[w].to(size)))


def gain(shares: torch.Tensor, weights: torch.Tensor) -> tuple[float, float]:
    """The two sums of a least-squares fit of errors to right values, each over its allowance."""
    return (shares * weights).sum().item(), magnitudes.sum_of_squares(weights)


def _error(lane: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Infinite where rounding alone can turn a finite value into NaN or Inf."""
    error = lane - right
    if not magnitudes.is_finite(error):
        error = error.nan_to_num_(math.inf, math.inf, math.inf).masked_fill_(~right.isfinite(), 0)
    return error


def _of_storing(size: torch.Tensor, stored: str, times: float) -> torch.Tensor:
    return (size * (times * FORMATS[stored].roundoff)).add_(times * FORMATS[stored].underflow)


def _largest_of_like_size(right: torch.Tensor, errors: torch.Tensor) -> torch.Tensor:
    """For each element, the largest error among those within a factor of about 16 of its size."""
    exponents = right.abs().nan_to_num_(0.0, 0.0).log2_().clamp_(-1100, 1100)
    groups = exponents.div_(4).floor_().add_(276).long().reshape(-1)
    largest = errors.new_zeros(560).scatter_reduce_(0, groups, errors.reshape(-1), "amax")
    nearby = torch.maximum(largest, largest.roll(-1))
    return nearby[groups].view(right.shape)
