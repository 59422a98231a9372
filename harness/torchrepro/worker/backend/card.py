"""Measuring on a GPU on which other cells launch a kernel now and then."""

from __future__ import annotations

import contextlib
import importlib
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from torchrepro.shared.messages.progress import Phase, Reporter, Room

# An idle card answers in about 25 us, and one that another process uses in 250 us or more (H200).
_IDLE_ANSWER_S = 1e-4
_ANSWERS = 6
_PATIENCE_OF_TUNING_S, _PATIENCE_AGAIN_S = 0.1, 1.0
PATIENCE_S = 3.0


def is_idle() -> bool:
    """Whether no other process has work on the card. It launches no kernel."""
    torch.cuda.synchronize()
    event, seconds = torch.cuda.Event(enable_timing=True), []
    for _ in range(_ANSWERS):
        start = time.perf_counter()
        event.record()
        event.synchronize()
        seconds.append(time.perf_counter() - start)
    return max(seconds[1:]) < _IDLE_ANSWER_S  # The first waits for the switch to this process.


def wait_until_idle(patience_s: float = PATIENCE_S) -> bool:
    deadline = time.perf_counter() + patience_s
    while not is_idle():
        if time.perf_counter() > deadline:
            return False
    return True


class Turns:
    """For the profiles of one step. After a disturbed one it waits longer, and then goes alone."""

    def __init__(self, reporter: Reporter, room: Room, patience_s: float) -> None:
        self._reporter, self._room, self._patience_s = reporter, room, patience_s
        self._disturbed = 0
        self.was_calm = True

    @contextlib.contextmanager
    def next(self) -> Iterator[None]:
        self._disturbed += not self.was_calm
        room = Room.ALONE if self._disturbed > 1 else self._room
        self._reporter.enter(Phase.TIMING, "cuda", room)
        was_idle = wait_until_idle(max(self._patience_s, self._disturbed * _PATIENCE_AGAIN_S))
        try:
            yield
            self.was_calm = was_idle and is_idle()
        finally:
            self._reporter.enter(Phase.TRACE)


class Autotuning(contextlib.ExitStack):
    """Inside, Inductor times each candidate kernel in a turn. With no reporter it does nothing."""

    def __init__(self, reporter: Reporter | None) -> None:
        super().__init__()
        self.waited_s = 0.0
        if reporter is None:
            return
        with contextlib.suppress(ModuleNotFoundError):  # It came with torch 2.5.
            timer = importlib.import_module("torch._inductor.runtime.benchmarking").benchmarker
            self._reporter, self._benchmark = reporter, timer.benchmark_gpu
            self.enter_context(mock.patch.object(timer, "benchmark_gpu", self._in_turn))

    def _in_turn(self, *args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        self._reporter.enter(Phase.STEP, "cuda", Room.MEASURING)
        wait_until_idle(_PATIENCE_OF_TUNING_S)
        self.waited_s += time.perf_counter() - start
        try:
            return self._benchmark(*args, **kwargs)
        finally:
            self._reporter.enter(Phase.STEP, "cuda")
