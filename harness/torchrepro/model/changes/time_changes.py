"""Whether a step's time changed, by which clock, and in which kernel.

The dashboard's compare.js has a port of `reading`, `noise_threshold` and `leading`.
"""

import math
import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from torchrepro.model import text
from torchrepro.model.cells.records import Cell
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.messages.progress import KEPT_KERNELS, LONG_STEP_S, Timing
from torchrepro.shared.messages.stacks import Stack


class Clock(Enum):
    WALL = "wall"
    KERNELS = "kernels"

    @property
    def words(self) -> str:
        return "wall time" if self is Clock.WALL else "kernel time"

    def median(self, timing: Timing) -> float | None:
        return timing.median_s if self is Clock.WALL else timing.device_s

    def resolves(self, old: float, new: float) -> bool:
        """Old profilers count in whole microseconds, which makes a short kernel's ratio coarse."""
        return self is Clock.WALL or abs(new - old) > _LEAST_KERNEL_GAP_S


SMALLEST_RATIO = {Clock.WALL: 1.15, Clock.KERNELS: 1.10}
"""Between runs that were made apart."""
_LEAST_KERNEL_GAP_S = 5e-6
_LEAST_SHARE = 0.25
_FEWEST_SAMPLES = 3
_FEWEST_CELLS_FOR_DRIFT = 8
_DRIFT_SIGMAS = 4
_MOST_CALL_RATIO = 1.2


class StepTime(NamedTuple):
    best: float
    low: float
    median: float
    high: float
    """`low` and `high` are the quartiles."""


@dataclass(frozen=True)
class Reading:
    """One cell's times on two stacks, by one clock."""

    clock: Clock
    old: float
    new: float
    moved: bool
    interval: tuple[float, float] | None = None
    """Of the ratio, at 95%. Only samples that were taken in turn give one."""
    disturbed: bool = False
    """Waiting for cores can drown a change, so such a reading rules none out."""

    @property
    def ratio(self) -> float:
        return self.new / self.old


def step_time(cell: Cell, clock: Clock = Clock.WALL) -> StepTime | str:
    """The cell's time, or why it cannot be compared with any other."""
    timing = cell.timing
    median = clock.median(timing) if timing else None
    if timing is None or median is None or cell.outcome not in (Outcome.PASS, Outcome.SLOW):
        return "one run has none"
    if clock is Clock.KERNELS:  # One sample is enough, and waiting for a core changes none.
        return _spread(median, timing.device_samples_s or [median])
    if timing.disturbed:
        return "they had to wait for cores"
    if len(timing.samples_s) >= _FEWEST_SAMPLES:
        return _spread(median, timing.samples_s)
    if median >= LONG_STEP_S:
        return _long_step_time(timing)
    return f"under {_FEWEST_SAMPLES} samples, so their noise is unknown"


def of_samples(samples: Sequence[float]) -> StepTime | None:
    """The time of a call that ran several times, unless it ran too few to show its noise."""
    if len(samples) < _FEWEST_SAMPLES:
        return None
    found = _spread(statistics.median(samples), samples)
    return found if isinstance(found, StepTime) else None


def _spread(median: float, samples: Sequence[float]) -> StepTime | str:
    if min(median, *samples) <= 0:
        return "a time is not above 0"
    low, _, high = statistics.quantiles(samples, n=4) if len(samples) > 1 else [median] * 3
    return StepTime(min(samples), low, median, high)


def _long_step_time(timing: Timing) -> StepTime:
    """A long step is sampled once, since one call averages over short disturbances.

    Its first call is a second sample, unless that was so much quicker that it did other work.
    """
    time, first = timing.median_s, timing.first_s or 0
    best = min(time, first) if first * _MOST_CALL_RATIO > time else time
    return StepTime(best, time, time, time)


def first_step_s(cell: Cell) -> float | None:
    """Its first-step time, if that can be compared.

    In a shared process it depends on what the earlier cells had loaded, so no two are alike.
    """
    return cell.timing.first_s if cell.timing and not cell.shared else None


def peak_bytes(cell: Cell) -> int | None:
    """Its peak memory, if that can be compared. On a CPU it too holds what a first call loads."""
    is_comparable = cell.device == "cuda" or not cell.shared
    return cell.timing.peak_bytes if cell.timing and is_comparable else None


def conditions(cell: Cell, stack: Stack) -> dict[str, object]:
    """What two times must share, each under the reason that is given if they do not."""
    return {
        "the hardware differs": stack.gpu if cell.device == "cuda" else stack.processor,
        "the case changed": cell.source_hash,
        "the thread count differs": cell.threads,
    }


def reading(clock: Clock, old: StepTime, new: StepTime, threshold: float) -> Reading:
    """It has moved if the medians lie beyond the noise of both sets of samples."""
    fast, slow = sorted((old, new), key=lambda each: each.median)
    # Interference only ever adds time, so a real change moves the best sample too.
    ratio = min(slow.median / fast.median, slow.best / fast.best)
    moved = slow.low > fast.high and ratio > threshold and clock.resolves(old.median, new.median)
    return Reading(clock, old.median, new.median, moved)


def noise_threshold(clock: Clock, pairs: Collection[tuple[StepTime, StepTime]]) -> float:
    """The smallest ratio that counts. Samples of one process cannot show how processes differ,
    but the scatter of all the cells' ratios does."""
    if len(pairs) < _FEWEST_CELLS_FOR_DRIFT:
        return SMALLEST_RATIO[clock]
    # A few cells give a rough estimate, and one that is too low raises false alarms.
    sigma = max(
        _scatter([new.best / old.best for old, new in pairs]),
        _scatter([new.median / old.median for old, new in pairs]),
    )
    return max(SMALLEST_RATIO[clock], math.exp(min(_DRIFT_SIGMAS * sigma, math.log(2))))


def _scatter(ratios: Sequence[float]) -> float:
    """The standard deviation of their logarithms, estimated so that outliers do not move it."""
    logs = [math.log(each) for each in ratios]
    middle = statistics.median(logs)
    return 1.4826 * statistics.median(abs(each - middle) for each in logs)


def leading(readings: Sequence[Reading]) -> Reading | None:
    """The reading that speaks for a cell: slower by either clock is slower."""
    moved = [each for each in readings if each.moved]
    return min(moved, key=lambda each: (each.ratio < 1, each.clock is Clock.KERNELS), default=None)


def moved_kernel(old: Timing | None, new: Timing | None) -> str | None:
    """The slower side's kernel that explains most of the gap, if it explains a good part."""
    if not (old and new and old.device_s and new.device_s):
        return None
    fast, slow = (old, new) if old.device_s < new.device_s else (new, old)
    gains = {name: time - _at_most(fast.kernels_s, name) for name, time in slow.kernels_s.items()}
    name = max(gains, key=gains.__getitem__, default=None)
    gap = abs(new.device_s - old.device_s)
    return name if name and gains[name] > _LEAST_SHARE * gap else None


def _at_most(kernels: Mapping[str, float], name: str) -> float:
    """A kernel that a full list lacks may have run, for no longer than the list's last."""
    return kernels.get(name, min(kernels.values()) if len(kernels) >= KEPT_KERNELS else 0)


def explanation(readings: Sequence[Reading], kernel: str | None) -> str | None:
    """Which clock `leading` is, what the other one showed, and the kernel. A CPU has one clock."""
    first = leading(readings)
    if first is None or all(each.clock is Clock.WALL for each in readings):
        return None
    parts = [first.clock.words]
    for each in readings:
        times = f"{text.seconds(each.old)} to {text.seconds(each.new)}"
        if each is not first:
            parts.append(f"{each.clock.words} {times if each.moved else 'showed no change'}")
    return "; ".join(parts + ([f"most of all {kernel}"] if kernel else []))
