"""This process's threads and the cores that they run on, where Linux can say."""

from __future__ import annotations

import contextlib
import glob
import os
import threading
import time

_LONGEST_SPIN_S = 0.05


def _others() -> set[int]:
    found = {int(os.path.basename(each)) for each in glob.glob("/proc/self/task/*")}
    return found - {threading.get_native_id()}


def _read(thread: int, name: str) -> bytes:
    with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/{name}", "rb") as file:
        return file.read()
    return b""


def waited_for_a_core() -> float:
    """The seconds for which the threads were ready but not run."""
    fields = (_read(each, "schedstat").split() for each in {threading.get_native_id(), *_others()})
    return sum(int(each[1]) for each in fields if len(each) > 1) / 1e9


def let_settle() -> None:
    """A pool's threads spin for a while after their work. This waits until they sleep."""
    deadline = time.perf_counter() + _LONGEST_SPIN_S
    while time.perf_counter() < deadline and any(map(_is_running, _others())):
        time.sleep(0.0002)


def _is_running(thread: int) -> bool:
    return _read(thread, "stat").rpartition(b") ")[2].startswith(b"R")


class Placement:
    """Keeps this thread and its pools on different cores, for the rest of the process.

    On a busy machine Linux puts one process's two threads on one core for seconds on end, and
    another's on two. Their times then differ twofold, however closely they take turns.
    """

    def __init__(self, team: int) -> None:
        self._cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        self._pools = _others() if 1 < team <= len(self._cores) else set()
        if self._pools:
            share = len(self._cores) // team
            self._pin(self._cores[:share], self._cores[share:])

    def review(self) -> None:
        """New threads inherit this one's cores, so a step that makes any gets all cores back."""
        if self._pools and _others() - self._pools:
            self._pools = set()
            self._pin(self._cores, self._cores)

    @staticmethod
    def _pin(own: list[int], others: list[int]) -> None:
        for thread in (0, *_others()):
            with contextlib.suppress(OSError):
                os.sched_setaffinity(thread, others if thread else own)
