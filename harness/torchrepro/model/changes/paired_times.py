"""Times of one cell that two stacks took in turn: their ratio, and when it is known well enough.

The unit is a pair of processes, not a sample. One process's samples share its memory layout and
its autotuned kernels, so more of them say nothing of how processes differ.
"""

import dataclasses
import functools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from torchrepro.model.changes.time_changes import Clock, Reading
from torchrepro.shared.messages.progress import Timing

LOOKS = (3, 5, 8, 12, 18, 27, 40)
"""The numbers of pairs at which sampling may stop."""
LEAST_EFFECT = {Clock.WALL: 1.10, Clock.KERNELS: 1.03}
_FALSE_ALARM_RISK = 0.02
"""For a whole comparison. It is split evenly among cells, clocks and looks."""
_SHOWN_RISK = 0.05
_MOST_ROUNDS = 12
_ROUNDS_S = 1.0

TimedPair = tuple[Timing, Timing]
_TRIMMED = 0.2
_FEWEST_TRIMMED = 6  # Five pairs, trimmed to three, would give a wider interval than three do.
_LEAST_SCATTER = 0.002  # Times are stored with four digits, so a few of them can be equal.


@dataclass(frozen=True)
class PairedTimes:
    readings: tuple[Reading, ...]
    pairs: int

    @property
    def is_settled(self) -> bool:
        return bool(self.readings) and not any(map(is_in_doubt, self.readings))

    @property
    def may_be_slower(self) -> bool:
        """Whether a slowdown was neither found nor ruled out."""
        return any(_may_reach(each, 1) for each in self.readings)


def is_in_doubt(reading: Reading) -> bool:
    """Whether it has not been seen to move, yet its interval holds a change that would count."""
    return _may_reach(reading, 0) or _may_reach(reading, 1)


def _may_reach(reading: Reading, end: int) -> bool:
    if reading.moved or reading.interval is None:
        return False
    ratio = reading.interval[end]
    is_large = (ratio if end else 1 / ratio) >= LEAST_EFFECT[reading.clock]
    return reading.disturbed or (
        is_large and reading.clock.resolves(reading.old, reading.old * ratio)
    )


def rounds_for(step_s: float) -> int:
    """An even number, so that each side goes first as often as the other."""
    return 2 * max(1, int(min(_MOST_ROUNDS, _ROUNDS_S / max(step_s, 1e-9))) // 2)


def weigh(pairs: Sequence[TimedPair], cells: int) -> PairedTimes:
    """`cells` is how many are timed in the whole comparison."""
    times = {clock: found for clock in Clock if len(found := _times(pairs, clock)) >= LOOKS[0]}
    readings = []
    for clock, found in times.items():
        estimate = trimmed_mean(found)
        old, new = estimate.old, estimate.new
        low, high = estimate.interval(_FALSE_ALARM_RISK / (cells * len(times) * len(LOOKS)))
        counts = max(new / old, old / new) >= LEAST_EFFECT[clock] and clock.resolves(old, new)
        moved = counts and not low <= 1 <= high
        disturbed = clock is Clock.WALL and any(map(_is_disturbed, calm(pairs)))
        readings.append(Reading(clock, old, new, moved, estimate.interval(_SHOWN_RISK), disturbed))
    return PairedTimes(tuple(readings), len(pairs))


def _times(pairs: Sequence[TimedPair], clock: Clock) -> list[tuple[float, float]]:
    if clock is Clock.KERNELS:
        found = ((_best_on_the_gpu(a), _best_on_the_gpu(b)) for a, b in pairs)
        return [(old, new) for old, new in found if old and new]
    return [(_best(a), _best(b)) for a, b in calm(pairs)]


def calm(pairs: Sequence[TimedPair], fewest: int = LOOKS[0]) -> Sequence[TimedPair]:
    """A long step on shared cores always waits for them, and then every pair has to serve."""
    found = [pair for pair in pairs if not _is_disturbed(pair)]
    return found if len(found) >= fewest else pairs


def _is_disturbed(pair: TimedPair) -> bool:
    return any(each.disturbed for each in pair)


def _best(timing: Timing) -> float:
    """Interference only adds time, and taking turns gave both sides the same calm spells."""
    return min(timing.samples_s)


def _best_on_the_gpu(timing: Timing) -> float | None:
    """A kernel that another program's interrupts is counted with the wait."""
    return min(timing.device_samples_s, default=timing.device_s)


def merged(pairs: Sequence[TimedPair], side: int) -> Timing:
    """One side's timing for its run's record. It has a sample for each process."""
    timings = [pair[side] for pair in calm(pairs)]
    samples = tuple(map(_best, timings))
    on_gpu = sorted((each for each in timings if each.device_s), key=lambda t: t.device_s or 0)
    return dataclasses.replace(
        on_gpu[len(on_gpu) // 2] if on_gpu else timings[0],
        median_s=statistics.median_low(samples),
        samples_s=samples,
        first_s=min((each.first_s for each in timings if each.first_s), default=None),
        disturbed=any(each.disturbed for each in timings),
        device_samples_s=tuple(each.device_s for each in on_gpu if each.device_s),
    )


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


def trimmed_mean(pairs: Sequence[tuple[float, float]]) -> Estimate:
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
