"""A ratio's confidence interval, from paired measurements of which a few may be wild."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

_TRIMMED = 0.2
_FEWEST_TRIMMED = 6  # Five pairs, trimmed to three, would give a wider interval than three do.
_LEAST_SCATTER = 0.002  # Times are stored with four digits, so a few of them can be equal.


@dataclass(frozen=True)
class Estimate:
    """The two sides' geometric means, over the pairs whose ratios are not extreme."""

    old: float
    new: float
    error: float
    """The standard error of the ratio's logarithm."""
    freedom: int

    @property
    def ratio(self) -> float:
        return self.new / self.old

    def interval(self, risk: float) -> tuple[float, float]:
        """The true ratio lies outside it with the probability `risk`."""
        reach = math.exp(min(t_quantile(risk, self.freedom) * self.error, 20))
        return self.ratio / reach, self.ratio * reach


def estimate(pairs: Sequence[tuple[float, float]]) -> Estimate:
    """Tukey and McLaughlin's trimmed mean of two or more pairs' log ratios."""
    ordered = sorted(pairs, key=lambda pair: pair[1] / pair[0])
    count = len(ordered)
    cut = int(_TRIMMED * count) if count >= _FEWEST_TRIMMED else 0
    kept = ordered[cut : count - cut]
    logs = [math.log(new / old) for old, new in kept]
    scatter = max(statistics.stdev([logs[0]] * cut + logs + [logs[-1]] * cut), _LEAST_SCATTER)
    old, new = map(statistics.geometric_mean, zip(*kept, strict=True))
    return Estimate(old, new, scatter * math.sqrt(count) / len(kept), len(kept) - 1)


@functools.cache
def t_quantile(risk: float, freedom: int) -> float:
    """The value that Student's |t| passes with the probability `risk`."""
    low, high = 0.0, math.pi / 2
    for _ in range(60):
        angle = (low + high) / 2
        low, high = (angle, high) if 1 - _within(angle, freedom) > risk else (low, angle)
    return math.sqrt(freedom) * math.tan(high)


def _within(angle: float, freedom: int) -> float:
    """The probability that |t| is under sqrt(freedom) * tan(angle), which is a finite series."""
    is_odd = freedom % 2
    total, term = 0.0, math.cos(angle) if is_odd else 1.0
    for power in range(is_odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    total *= math.sin(angle)
    return (angle + total) * 2 / math.pi if is_odd else total
