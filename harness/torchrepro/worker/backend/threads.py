"""This process's threads and the cores that they run on, where Linux can say."""

from __future__ import annotations

import contextlib
import glob
import os
import threading
import time

import torch

_LONGEST_SPIN_S = 0.05
_MOST_IN_A_TEAM = 8
_TRIAL_S, _ALONE_S = 0.1, 2.0
_CROWDED = 0.2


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


class Team:
    """As many threads for torch as find a core each. `review` is called between operators.

    Threads that share cores wait for each other at every barrier, and can be ten times slower than
    one alone. So a team that had to wait falls back to one thread, and tries again later.
    """

    def __init__(self) -> None:
        self.size = half_of_the_idle_cores()
        self._begin(_TRIAL_S)

    def review(self) -> None:
        passed = time.perf_counter() - self._since
        if passed > self._stint_s:
            is_crowded = self.size > 1 and waited_for_a_core() - self._waited > _CROWDED * passed
            self.size = 1 if is_crowded else half_of_the_idle_cores()
            self._begin(_ALONE_S if is_crowded else _TRIAL_S)
        if torch.get_num_threads() != self.size:  # Autograd's thread has a count of its own.
            torch.set_num_threads(self.size)

    def _begin(self, stint_s: float) -> None:
        self._stint_s, self._waited, self._since = stint_s, waited_for_a_core(), time.perf_counter()


def half_of_the_idle_cores() -> int:
    """At least two, since a container is told the load of its whole host."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 2
    idle = cores
    with contextlib.suppress(OSError), open("/proc/loadavg") as file:
        idle -= int(file.read().split()[3].split("/")[0]) - 1
    return min(max(idle // 2, 2), cores, _MOST_IN_A_TEAM)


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
