"""Timing a step, and its peak memory."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch

from torchrepro.shared.messages.progress import LONG_STEP_S, ROUND, Phase, Reporter, Room, Timing
from torchrepro.shared.messages.tasks import CellTask
from torchrepro.worker.backend import card, device_time, threads

Step = Callable[[], object]


class Effort(NamedTuple):
    warm_up_s: float
    sample_s: float
    """The least length of a sample. A shorter step is called several times for each."""
    total_s: float
    most_samples: int
    fewest_samples: Mapping[float, int]
    """By the longest step that gets so many. A longer one gets one sample."""
    retakes_s: float
    patience_s: float
    """How long it waits for other processes' kernels to end."""


FULL = Effort(0.03, 0.001, 0.2, 30, {LONG_STEP_S: 5, 3.0: 3}, 1.0, card.PATIENCE_S)
BRIEF = Effort(0.001, 0.0004, 0.005, 7, {0.005: 5, LONG_STEP_S: 3}, 0.03, 0.03)
_MOST_WAITING = 0.25
_TRIES_IN_ROUND = 3
# A CPU step up to this long often runs on one thread, and trying it beside others costs little.
_SHORT_STEP_S = 0.003


class EarlierCalls(NamedTuple):
    first_s: float
    quickest_s: float
    operators: int


class Samples(NamedTuple):
    seconds: list[float]
    calls: int
    """How many calls each is the mean of."""
    disturbed: bool


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def measure(
    reporter: Reporter, step: Step, task: CellTask, host: HostMemory, earlier: EarlierCalls
) -> Timing:
    """Steady timings of a step that has been called before."""
    device, effort = task.mode.device, FULL if task.in_full else BRIEF
    room = Room.ALONE if task.control or task.rounds else Room.MEASURING
    if device == "cuda":
        reporter.enter(Phase.TRACE)
        device_time.prepare()
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
    samples = None
    if device == "cpu" and effort is BRIEF and earlier.quickest_s <= _SHORT_STEP_S:
        reporter.enter(Phase.TIMING, device)
        samples = _sample(step, device, effort)
    if samples is None or samples.disturbed:
        reporter.enter(Phase.TIMING, device, room)
        if task.rounds:
            samples = _sample_in_rounds(reporter, step, device, task.rounds)
        else:
            samples = _sample_calmly(step, device, effort)
    timing = Timing(
        median_s=_rounded(statistics.median(samples.seconds)),
        first_s=_rounded(earlier.first_s),
        samples_s=tuple(map(_rounded, samples.seconds)),
        calls_per_sample=samples.calls,
        peak_bytes=torch.cuda.max_memory_allocated() - held if device == "cuda" else host.peak(),
        disturbed=samples.disturbed,
    )
    on_gpu = None
    if device == "cuda":
        # A neighbour cuts into a step's kernels only once these have run for a time slice.
        patience_s = card.PATIENCE_S if task.in_full else min(50 * timing.median_s, card.PATIENCE_S)
        turns = card.Turns(reporter, room, patience_s)
        on_gpu = device_time.measure(step, timing.median_s, earlier.operators, turns, task.in_full)
    reporter.enter(Phase.TRACE, "cpu" if device == "cpu" else None)
    if on_gpu is None:
        return timing
    return dataclasses.replace(
        timing,
        device_s=_rounded(statistics.median(on_gpu.samples)),
        device_samples_s=tuple(map(_rounded, on_gpu.samples)),
        kernels_s={name: _rounded(seconds) for name, seconds in on_gpu.longest.items()},
    )


def _sample_calmly(step: Step, device: str, effort: Effort) -> Samples:
    began = time.perf_counter()
    while True:
        samples = _sample(step, device, effort)
        if not samples.disturbed or time.perf_counter() - began > effort.retakes_s:
            return samples


def _sample(step: Step, device: str, effort: Effort) -> Samples:
    is_busy = device == "cuda" and not card.wait_until_idle(effort.patience_s)
    start, waited = time.perf_counter(), threads.waited_for_a_core()
    each = spent = _time(step, device, 1)
    samples = [each] if each > effort.total_s else []  # At that length, earlier calls warmed it.
    while spent < effort.warm_up_s:
        each = _time(step, device, 1)
        spent += each
    calls = _calls_per_sample(each, effort)
    fewest = next((count for most, count in effort.fewest_samples.items() if each <= most), 1)
    while len(samples) < fewest or (
        len(samples) < effort.most_samples and sum(samples) * calls < effort.total_s
    ):
        samples.append(_time(step, device, calls))
    return Samples(samples, calls, is_busy or _has_waited(waited, time.perf_counter() - start))


def _has_waited(before: float, seconds: float) -> bool:
    """OpenMP threads that must share a core lose a scheduler tick at each barrier."""
    return threads.waited_for_a_core() - before > _MOST_WAITING * seconds


def _calls_per_sample(step_s: float, effort: Effort) -> int:
    return math.ceil(effort.sample_s / max(step_s, 1e-7))


def _sample_in_rounds(reporter: Reporter, step: Step, device: str, rounds: int) -> Samples:
    """One sample in each round, while another stack's process waits to take its own.

    The best sample is the one that counts, so they are disturbed only if that one was.
    """
    placement = threads.Placement(torch.get_num_threads() if device == "cpu" else 1)
    warm = [_time(step, device, 1)]
    while sum(warm) < FULL.warm_up_s:
        warm.append(_time(step, device, 1))
    samples, calls = [], _calls_per_sample(min(warm), FULL)
    # A short step's first try finds cold caches and sleeping threads.
    tries = _TRIES_IN_ROUND if min(warm) < FULL.warm_up_s else 1
    for _ in range(rounds):
        placement.review()
        _next_round(reporter)
        samples.append(min(_watched(step, device, calls) for _ in range(tries)))
    _next_round(reporter)  # What is left to do must not come between the last two samples.
    return Samples([seconds for seconds, _ in samples], calls, min(samples)[1])


def _watched(step: Step, device: str, calls: int) -> tuple[float, bool]:
    """A sample, and whether it was disturbed."""
    waited = threads.waited_for_a_core()
    seconds = _time(step, device, calls)
    return seconds, _has_waited(waited, seconds * calls)


def _next_round(reporter: Reporter) -> None:
    threads.let_settle()  # They would spin on cores that the other side needs.
    reporter.enter(Phase.TIMING, ROUND)


def shift_the_heap() -> object:
    """Forks of one server would put their tensors at the same addresses, and so be lucky or
    unlucky with the caches in the same way. The caller holds on to the result."""
    draw = random.SystemRandom()
    return [bytearray(draw.randrange(1 << power)) for power in range(10, 21)]


def _time(step: Step, device: str, calls: int) -> float:
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        step()
    synchronize(device)
    return (time.perf_counter() - start) / calls


def _rounded(seconds: float) -> float:
    return float(f"{seconds:.4g}")


class HostMemory:
    """How far this process's resident memory rises from now on, where Linux can say."""

    def __init__(self) -> None:
        self._start = self._reset()
        self._earlier = 0

    @contextlib.contextmanager
    def leaving_out(self) -> Iterator[None]:
        self._earlier = self.peak() or 0
        yield
        self._reset()

    def peak(self) -> int | None:
        now = None if self._start is None else self._high_water()
        return None if now is None or self._start is None else max(now - self._start, self._earlier)

    def _reset(self) -> int | None:
        with contextlib.suppress(OSError):
            with open("/proc/self/clear_refs", "w") as file:
                file.write("5")  # Resets the high-water mark.
            return self._high_water()
        return None

    @staticmethod
    def _high_water() -> int | None:
        with open("/proc/self/status") as file:
            return next((int(line.split()[1]) * 1024 for line in file if "VmHWM" in line), None)
