"""Timing a step, and its peak memory."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator

import torch

from torchrepro.shared.protocol import LONG_STEP_S, ROUND, Phase, Reporter, Timing
from torchrepro.worker.backend import device_time, threads

Step = Callable[[], object]

_WARM_UP_S = 0.03
_SAMPLE_S = 0.001
_BUDGET_S = 0.2
_MOST_SAMPLES = 30
_SLOW_STEP_S = 0.5
_MOST_WAITING = 0.25
_RETAKES_S = 1.0
_TRIES_IN_ROUND = 3


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def measure(
    reporter: Reporter,
    step: Step,
    device: str,
    first_s: float,
    host: HostMemory,
    *,
    operators: int = 0,
    rounds: int = 0,
) -> Timing:
    """Steady timings of a step whose first call, of this many operators, is already done."""
    if device == "cuda" and not device_time.prepare.cache_info().currsize:
        reporter.enter(Phase.TRACE)  # The card would stand idle while the profiler starts.
        device_time.prepare()
    reporter.enter(Phase.TIMING, device, alone=True)
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
    if rounds:
        samples, calls, disturbed = _sample_in_rounds(reporter, step, device, rounds)
    else:
        samples, calls, disturbed = _sample_calmly(step, device)
    timing = Timing(
        median_s=_rounded(statistics.median(samples)),
        first_s=_rounded(first_s),
        samples_s=tuple(map(_rounded, samples)),
        calls_per_sample=calls,
        peak_bytes=torch.cuda.max_memory_allocated() - held if device == "cuda" else host.peak(),
        disturbed=disturbed,
    )
    if device != "cuda":
        return timing
    reporter.enter(Phase.TIMING, device, alone=True)  # The kernels get a time limit of their own.
    on_gpu = device_time.measure(step, timing.median_s, operators)
    if on_gpu is None:
        return timing
    return dataclasses.replace(
        timing,
        device_s=_rounded(statistics.median(on_gpu.samples)),
        device_samples_s=tuple(map(_rounded, on_gpu.samples)),
        kernels_s={name: _rounded(seconds) for name, seconds in on_gpu.longest.items()},
    )


def _sample_calmly(step: Step, device: str) -> tuple[list[float], int, bool]:
    """As `_sample`, and whether even its last try was disturbed."""
    # OpenMP threads that must share a core lose a scheduler tick at each barrier: 8 ms for 10 us.
    began = time.perf_counter()
    while True:
        start, waited = time.perf_counter(), threads.waited_for_a_core()
        samples, calls = _sample(step, device)
        now = time.perf_counter()
        disturbed = threads.waited_for_a_core() - waited > _MOST_WAITING * (now - start)
        if not disturbed or now - began > _RETAKES_S:
            return samples, calls, disturbed


def _sample(step: Step, device: str) -> tuple[list[float], int]:
    """The samples, and how many calls each is the mean of."""
    each = spent = _time(step, device, 1)
    samples = [each] if each > _SLOW_STEP_S else []  # At that length, the first call warmed it.
    while spent < _WARM_UP_S:
        each = _time(step, device, 1)
        spent += each
    calls = _calls_per_sample(each)
    fewest = 1 if each > LONG_STEP_S else 3 if each > _SLOW_STEP_S else 5
    while len(samples) < fewest or (
        len(samples) < _MOST_SAMPLES and sum(samples) * calls < _BUDGET_S
    ):
        samples.append(_time(step, device, calls))
    return samples, calls


def _calls_per_sample(step_s: float) -> int:
    return math.ceil(_SAMPLE_S / max(step_s, 1e-7))


def _sample_in_rounds(
    reporter: Reporter, step: Step, device: str, rounds: int
) -> tuple[list[float], int, bool]:
    """One sample in each round, while another stack's process waits to take its own.

    The best sample is the one that counts, so they are disturbed only if that one was.
    """
    placement = threads.Placement(torch.get_num_threads() if device == "cpu" else 1)
    warm = [_time(step, device, 1)]
    while sum(warm) < _WARM_UP_S:
        warm.append(_time(step, device, 1))
    samples, calls = [], _calls_per_sample(min(warm))
    # A short step's first try finds cold caches and sleeping threads.
    tries = _TRIES_IN_ROUND if min(warm) < _WARM_UP_S else 1
    for _ in range(rounds):
        placement.review()
        _next_round(reporter)
        samples.append(min(_watched(step, device, calls) for _ in range(tries)))
    _next_round(reporter)  # What is left to do must not come between the last two samples.
    return [seconds for seconds, _ in samples], calls, min(samples)[1]


def _watched(step: Step, device: str, calls: int) -> tuple[float, bool]:
    """A sample, and whether it was disturbed."""
    waited = threads.waited_for_a_core()
    seconds = _time(step, device, calls)
    return seconds, threads.waited_for_a_core() - waited > _MOST_WAITING * seconds * calls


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
