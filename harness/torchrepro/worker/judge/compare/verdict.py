"""Judging one output against its right values and an allowance. Pure functions of tensors."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from torchrepro.shared.messages.outcomes import FaultKind
from torchrepro.worker.judge.compare import allowance as allowances
from torchrepro.worker.judge.compare import magnitudes
from torchrepro.worker.judge.compare.allowance import Allowance
from torchrepro.worker.judge.compare.magnitudes import Window

_HUGE = 1e300
_MOST_SHARE = 3.0
"""What one element can add to the average, so that an outlier is not taken for a general error."""
_WORST_FIRST = (FaultKind.NAN, FaultKind.LACKS_NAN, FaultKind.INF)


@dataclass(frozen=True)
class Comparison:
    """One output, and what it is held against."""

    got: torch.Tensor
    right: torch.Tensor
    allowance: Allowance | None
    """None for whole numbers, which must be equal."""
    scale: float = 1.0
    """What the overall error is relative to."""


@dataclass(frozen=True)
class Verdict:
    fault: FaultKind | None = None
    overall: float = 0.0
    worst: float = 0.0
    limit: float = 0.0
    """The elements' mean allowance, relative to the same scale."""
    used_as_a_whole: float = 0.0
    """The share of its allowance that the output used, by the tests that ignore outliers."""
    used: float = 0.0
    """The share of its allowance that the output used, by the strictest test."""

    @property
    def is_right_as_a_whole(self) -> bool:
        return self.used_as_a_whole <= 1

    @property
    def is_plainly_off(self) -> bool:
        return self.used_as_a_whole > 3 or self.used > 30


@dataclass(frozen=True)
class ComparedWindow:
    """A window of a comparison in float64. Where either side is not finite, `error` is 0."""

    window: Window
    got: torch.Tensor
    want: torch.Tensor
    size: torch.Tensor
    error: torch.Tensor
    allowed: torch.Tensor
    misplaced: Mapping[FaultKind, torch.Tensor]
    finite: int


def scales(expected: Mapping[str, torch.Tensor]) -> dict[str, float]:
    """Each output's RMS. One that is truly zero, but for float64's noise, takes a neighbour's.

    Signatures state the overall error relative to this. It has no part in finding a fault.
    """
    own = [magnitudes.rms(tensor) for tensor in expected.values()]
    floats = [size for size, each in zip(own, expected.values()) if each.is_floating_point()]
    zero = magnitudes.TRUE_ZERO * min(max(floats, default=0.0), 1e3)
    real = [size if size > max(zero, 1e-14) else 0.0 for size in own]
    found = {}
    for index, name in enumerate(expected):
        before = next(filter(None, reversed(real[:index])), 0.0)
        after = next(filter(None, real[index:]), 0.0)
        found[name] = real[index] or max(before, after) or 1.0
    return found


def judge(comparison: Comparison) -> Verdict:
    allowance, scale = comparison.allowance, comparison.scale
    if comparison.got.shape != comparison.right.shape:
        return Verdict(FaultKind.SHAPE)
    if allowance is None:
        is_equal = torch.equal(comparison.got, comparison.right.to(comparison.got))
        return Verdict(None if is_equal else FaultKind.DIFFERS)
    misplaced: set[FaultKind] = set()
    squares = allowed = shares = along = weight = worst = most = 0.0
    finite = lost = 0
    for part in windows(comparison):
        misplaced.update(kind for kind, where in part.misplaced.items() if where.any())
        finite += part.finite
        share = part.error / part.allowed
        if allowance.gain < math.inf:
            sums = allowances.gain(share, (part.want / part.allowed).nan_to_num_(0.0, 0.0, 0.0))
            along, weight = along + sums[0], weight + sums[1]
        most = max(most, share.abs_().max().item())
        shares += (share if most <= 1 else share.clamp_(max=_MOST_SHARE)).sum().item()
        sizes = part.error.abs_()
        if allowance.lost < 1:
            short = part.size.sub(sizes, alpha=2).clamp_(max=0)
            if allowance.zero >= 0:
                short.masked_fill_(part.size <= allowance.zero, 0)
            lost += int(torch.count_nonzero(short))
        squares += magnitudes.sum_of_squares(sizes / scale)
        worst = max(worst, sizes.div_(part.size.add_(scale)).max().item())
        total = part.allowed.sum().item()
        allowed += total if math.isfinite(total) else part.allowed.nan_to_num(0, 0).sum().item()
    overall = min(math.sqrt(squares / (finite or 1)), _HUGE)
    as_a_whole = max(
        shares / (finite or 1) / allowance.mean,
        abs(along / weight) / allowance.gain if 0 < weight < math.inf else 0.0,
        overall / allowance.overall,
    )
    used = max(as_a_whole, most)
    fault = next((kind for kind in _WORST_FIRST if kind in misplaced), None)
    fault = fault or (FaultKind.OFF if used > 1 or lost > allowance.lost * finite else None)
    limit = min(allowed / (finite or 1) / scale, allowance.overall, _HUGE)
    return Verdict(fault, overall, min(worst, _HUGE), limit, as_a_whole, used)


def admits(comparison: Comparison) -> bool:
    """Like `judge`, but quick for an output that is far off."""
    is_far = (bool((part.error.abs() > part.allowed).any()) for part in windows(comparison))
    return not any(is_far) and judge(comparison).fault is None


def windows(comparison: Comparison) -> Iterator[ComparedWindow]:
    assert comparison.allowance
    for window in magnitudes.windows(comparison.got):
        narrow = comparison.got[window]
        got, want = narrow.double(), comparison.right[window].to(narrow.device).double()
        error, size, misplaced, count = got - want, want.abs(), {}, got.numel()
        is_finite = magnitudes.is_finite(error)
        allowed = comparison.allowance.of(size if is_finite else size.nan_to_num_(0, 0), window)
        if not is_finite:
            finite = got.isfinite() & want.isfinite()
            count = int(finite.sum())
            misplaced = _misplaced(got, want, allowed, narrow.dtype)
            error = error.masked_fill_(~finite, 0).clamp_(-_HUGE, _HUGE)
        yield ComparedWindow(window, got, want, size, error, allowed, misplaced, count)


def _misplaced(
    got: torch.Tensor, want: torch.Tensor, allowed: torch.Tensor, dtype: torch.dtype
) -> dict[FaultKind, torch.Tensor]:
    got_nan, want_nan, is_settled = got.isnan(), want.isnan(), allowed.isfinite()
    # A right value at or beyond the output type's range may come out as that infinity.
    overflowed = got.isinf() & ((want + want.sign() * allowed).to(dtype).double() == got)
    infinite = (got.isinf() | want.isinf()) & ~got_nan & ~want_nan
    return {
        FaultKind.NAN: got_nan & ~want_nan & is_settled,
        FaultKind.LACKS_NAN: want_nan & ~got_nan,
        FaultKind.INF: infinite & (got != want) & ~overflowed & is_settled,
    }
