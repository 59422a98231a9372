"""Steps in a history of timings: binary segmentation of their logarithms, robust to bad nights."""

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from torchrepro.model.changes.time_changes import SMALLEST_RATIO, Clock

SETTLED = 3
"""How many runs a level must last to be told from a bad night."""
_LEAST_STEP = math.log(SMALLEST_RATIO[Clock.WALL])
_LEAST_JUMP = math.log(1.4)
_LEAST_NOISE = 0.01
_SIGMAS = 5.0
_SHORT = 12
_REACH = 10
_MEDIAN_ERROR = 1.25  # A median's standard error, against a mean's.


@dataclass(frozen=True)
class LevelShift:
    at: int
    """The first point of the new level."""
    before: float
    after: float
    settled: bool = True

    @property
    def ratio(self) -> float:
        return self.after / self.before


def find(times: Sequence[float], spread: float = 0.0) -> list[LevelShift]:
    """`spread` is the log of the ratio of the quartiles within the newest runs' own samples."""
    if len(times) < 2:
        return []
    logs = list(map(math.log, times))
    noise = _noise(logs)
    edges = [0, len(logs)]
    if len(logs) >= 2 * SETTLED:
        edges[1:1] = _splits(_without_spikes(logs), noise, 0, len(logs))
    levels = _merge_alike(logs, edges, noise)
    steps = [
        LevelShift(at, math.exp(before), math.exp(after))
        for at, (before, after) in zip(edges[1:], itertools.pairwise(levels), strict=False)
    ]
    return steps + _fresh_jump(logs, edges[-2], spread)


def _noise(logs: Sequence[float]) -> float:
    """The noise is taken from neighbours' differences, since a step changes only one of them."""
    gaps = list(map(abs, map(operator.sub, logs[1:], logs)))
    return max(median(gaps) * 1.05, _LEAST_NOISE) if gaps else _LEAST_NOISE


def _without_spikes(logs: list[float]) -> list[float]:
    """The median of each three neighbours."""
    inner = [
        (b if b < c else (c if a < c else a)) if a < b else (a if a < c else (c if b < c else b))
        for a, b, c in zip(logs, logs[1:], logs[2:], strict=False)
    ]
    return [inner[0], *inner, inner[-1]]


def _splits(logs: list[float], noise: float, start: int, end: int) -> list[int]:
    """Every place that may be a step. `_merge_alike` has the last word."""
    found, open_parts = [], [(start, end)]
    while open_parts:
        start, end = open_parts.pop()
        part, size = logs[start:end], end - start
        if size < 2 * SETTLED or max(part) - min(part) < _LEAST_STEP:
            continue
        sums = list(itertools.accumulate(part, initial=0.0))
        mean = sums[-1] / size
        gains = [
            (gap := sums[cut] - cut * mean) * gap / (cut * (size - cut))
            for cut in range(SETTLED, size - SETTLED + 1)
        ]
        best = max(gains)
        if best * size > (4 * noise) ** 2:
            found.append(cut := start + SETTLED + gains.index(best))
            open_parts += [(start, cut), (cut, end)]
    return sorted(found)


def _merge_alike(logs: list[float], edges: list[int], noise: float) -> list[float]:
    """Drop the weakest edge until each one left is a step. Returns the levels between them."""
    if len(edges) == 2:
        return []
    while True:
        for place in range(1, len(edges) - 1):
            edges[place] = _sharpened(logs, *edges[place - 1 : place + 2])
        parts = [sorted(logs[start:end]) for start, end in itertools.pairwise(edges)]
        strengths = [_strength(a, b, noise) for a, b in itertools.pairwise(parts)]
        if min(strengths, default=1) >= 1:
            return list(map(median, parts))
        del edges[strengths.index(min(strengths)) + 1]


def _sharpened(logs: list[float], start: int, edge: int, end: int) -> int:
    """The nearby edge that best fits the two medians. Means are drawn aside by further steps."""
    before, after = median(logs[start:edge]), median(logs[edge:end])
    first, last = max(edge - _REACH, start + SETTLED), min(edge + _REACH, end - SETTLED)
    gains = (abs(each - before) - abs(each - after) for each in logs[first:last])
    costs = list(itertools.accumulate(gains, initial=0.0))
    return first + costs.index(min(costs))


def _strength(a: list[float], b: list[float], noise: float) -> float:
    """The result is 1 or more if there is a step between the two sorted sides."""
    low, high = sorted((a, b), key=median)
    # A short level must hold in nearly every run, or a cluster of bad nights would make one.
    top = low[-1 - len(low) // 6] if len(low) < _SHORT else median(low)
    bottom = high[len(high) // 6] if len(high) < _SHORT else median(high)
    error = _MEDIAN_ERROR * noise * math.sqrt(1 / len(a) + 1 / len(b))
    return (bottom - top) / max(_LEAST_STEP, _SIGMAS * error)


def _fresh_jump(logs: list[float], start: int, spread: float) -> list[LevelShift]:
    """The newest run or two, if they lie beyond anything that this level has done before."""
    for at in range(max(len(logs) - SETTLED + 1, start + 1), len(logs)):
        past, fresh = logs[start:at], logs[at:]
        if min(fresh) <= max(past) + _LEAST_STEP and max(fresh) >= min(past) - _LEAST_STEP:
            continue
        level = median(past)
        least = max(_LEAST_JUMP, 2 * spread, _SIGMAS * _noise(past))
        if min(fresh) > level + least or max(fresh) < level - least:
            return [LevelShift(at, math.exp(level), math.exp(median(fresh)), settled=False)]
    return []
