"""Timing a step, and its peak memory."""

from __future__ import annotations

import contextlib
import glob
import math
import statistics
import time
from collections.abc import Callable, Iterator

import torch

from torchrepro.protocol import LONG_STEP_S, Timing

Step = Callable[[], object]

_WARM_UP_S = 0.03
_SAMPLE_S = 0.001
_BUDGET_S = 0.2
_MOST_SAMPLES = 30
_SLOW_STEP_S = 0.5
_MOST_WAITING = 0.25
_RETAKES_S = 1.0


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def measure(step: Step, device: str, first_s: float, host: HostMemory) -> Timing:
    """Steady timings of a step whose first call is already done."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
    # OpenMP threads that must share a core lose a scheduler tick at each barrier: 8 ms for 10 us.
    began = time.perf_counter()
    while True:
        start, waited = time.perf_counter(), _waited_for_a_core()
        samples, calls = _sample(step, device)
        now = time.perf_counter()
        disturbed = _waited_for_a_core() - waited > _MOST_WAITING * (now - start)
        if not disturbed or now - began > _RETAKES_S:
            break
    return Timing(
        median_s=_rounded(statistics.median(samples)),
        first_s=_rounded(first_s),
        samples_s=tuple(map(_rounded, samples)),
        calls_per_sample=calls,
        peak_bytes=torch.cuda.max_memory_allocated() - held if device == "cuda" else host.peak(),
        disturbed=disturbed,
    )


def _sample(step: Step, device: str) -> tuple[list[float], int]:
    """The samples, and how many calls each is the mean of."""
    each = spent = _time(step, device, 1)
    samples = [each] if each > _SLOW_STEP_S else []  # At that length, the first call warmed it.
    while spent < _WARM_UP_S:
        each = _time(step, device, 1)
        spent += each
    calls = math.ceil(_SAMPLE_S / max(each, 1e-7))
    fewest = 1 if each > LONG_STEP_S else 3 if each > _SLOW_STEP_S else 5
    while len(samples) < fewest or (
        len(samples) < _MOST_SAMPLES and sum(samples) * calls < _BUDGET_S
    ):
        samples.append(_time(step, device, calls))
    return samples, calls


def _waited_for_a_core() -> float:
    """The seconds for which this process's threads were ready but not run, where Linux can say."""
    nanoseconds = 0
    for path in glob.glob("/proc/self/task/*/schedstat"):
        with contextlib.suppress(OSError, IndexError, ValueError), open(path) as file:
            nanoseconds += int(file.read().split()[1])
    return nanoseconds / 1e9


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
