"""Timing a step, and its peak memory."""

from __future__ import annotations

import contextlib
import math
import os
import statistics
import time
from typing import Any

import torch

from torchrepro.worker.spec import Step

_WARM_UP_S = 0.03
_SAMPLE_S = 0.001
_BUDGET_S = 0.2
_MOST_SAMPLES = 30
_LONG_STEP_S = 0.5
_VERY_LONG_STEP_S = 3.0
_LOOK_S = 0.002
_MOST_LOOKS = 200
_IDLE_LOOKS = 4


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def wait_for_cores(threads: int, loadavg: str = "/proc/loadavg") -> bool:
    """Give the machine a moment to free a core for each thread, and say whether it did.

    A neighbour that has just lost its turn is still ending one child and starting the next. OpenMP
    threads that share a core meanwhile lose a scheduler tick at every barrier: 8 ms for 10 us.
    """
    spare, idle = max((os.cpu_count() or 1) - threads, 0), 0
    with contextlib.suppress(OSError):
        for _ in range(_MOST_LOOKS):
            with open(loadavg) as file:
                others = int(file.read().split()[3].split("/")[0]) - 1
            idle = idle + 1 if others <= spare else 0
            if idle == _IDLE_LOOKS:
                return True
            time.sleep(_LOOK_S)
    return False


def measure(step: Step, device: str, first_s: float, host: HostMemory) -> dict[str, Any]:
    """Steady timings of a step whose first call is already done."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
    each = spent = _time(step, device, 1)
    samples = [each] if each > _LONG_STEP_S else []  # At that length, the first call warmed it.
    while spent < _WARM_UP_S:
        each = _time(step, device, 1)
        spent += each
    calls = math.ceil(_SAMPLE_S / max(each, 1e-7))
    fewest = 1 if each > _VERY_LONG_STEP_S else 3 if each > _LONG_STEP_S else 5
    while len(samples) < fewest or (
        len(samples) < _MOST_SAMPLES and sum(samples) * calls < _BUDGET_S
    ):
        samples.append(_time(step, device, calls))
    return {
        "median_s": _rounded(statistics.median(samples)),
        "first_s": _rounded(first_s),
        "samples_s": [_rounded(sample) for sample in samples],
        "calls_per_sample": calls,
        "peak_bytes": torch.cuda.max_memory_allocated() - held if device == "cuda" else host.peak(),
    }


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
        self._start = None
        with contextlib.suppress(OSError):
            with open("/proc/self/clear_refs", "w") as file:
                file.write("5")  # Resets the high-water mark.
            self._start = self._high_water()

    def peak(self) -> int | None:
        now = None if self._start is None else self._high_water()
        return None if now is None or self._start is None else max(now - self._start, 0)

    @staticmethod
    def _high_water() -> int | None:
        with open("/proc/self/status") as file:
            return next((int(line.split()[1]) * 1024 for line in file if "VmHWM" in line), None)
