"""Timing one cell on two stacks at once: a process each, which take their samples in turn."""

from __future__ import annotations

import functools
import queue
import random
import threading
from collections.abc import Sequence
from dataclasses import dataclass

from torchrepro.model.cells.records import Cell
from torchrepro.services.execution import turns
from torchrepro.services.execution.machine import demand
from torchrepro.services.execution.runner import Job, Runner
from torchrepro.shared.messages.progress import ROUND, Room
from torchrepro.shared.messages.stacks import Device

SHORT_SPINS = {"GOMP_SPINCOUNT": "1000", "KMP_BLOCKTIME": "1"}
"""Variables for both stacks. Intel's and LLVM's idle threads would spin for 200 ms. With the usual
count, two of GNU's that have to share a core make a short step ten times as long."""


@dataclass(frozen=True)
class Side:
    runner: Runner
    job: Job


@dataclass(frozen=True)
class Pair:
    cells: tuple[Cell, ...]
    is_interleaved: bool
    """Whether every sample of one side was taken next to the other's."""


def devices_for(sides: Sequence[Side]) -> list[Device]:
    """The devices that both stacks see, and that hold both processes."""
    if any(demand(side.job.variant, side.job.mode)[1] > 1 for side in sides):
        return []  # A pair has one device.
    old, new = (side.runner.machine.devices(side.job.mode.device) for side in sides)
    common = [each for each in old if each.identity in (other.identity for other in new)]
    return [each for each in common if each.total_gib >= _gib(sides)]


def time_in_turn(sides: Sequence[Side], rounds: int) -> Pair:
    """The pair has one turn alone on its device, within which only one side runs at a time."""
    with turns.reserve(devices_for(sides), _gib(sides)) as device:
        turn = turns.Turn()
        turn.take(device, Room.ALONE)
        try:
            return _conduct([_Process(side, rounds, device) for side in sides], rounds)
        finally:
            turn.release()


def _gib(sides: Sequence[Side]) -> float:
    return sum(demand(side.job.variant, side.job.mode)[0] for side in sides)


def _conduct(processes: list[_Process], rounds: int) -> Pair:
    order, met = random.sample(processes, 2), 0
    try:
        while waiting := [each for each in order if each.cell is None]:
            for each in waiting:
                each.advance()
            met += all(each.cell is None for each in processes)
            # Each side goes first in one of every two rounds. Which one is drawn, so that no
            # rhythm of the machine can fall on one side.
            order = random.sample(order, 2) if met % 2 else order[::-1]
    finally:
        for each in processes:
            each.abandon()
    cells = tuple(each.cell for each in processes if each.cell)
    # A child whose server was killed starts again, and then its rounds are not the other's.
    return Pair(cells, met >= rounds and all(each.rounds == met for each in processes))


class _Abandoned(Exception):
    pass


class _Process:
    """One side's child. A thread supervises it, and holds it still at the start of each round."""

    def __init__(self, side: Side, rounds: int, device: Device) -> None:
        self.cell: Cell | None = None
        self.rounds = 0
        self._time = functools.partial(side.runner.time_in_rounds, side.job, rounds, device)
        self._thread = threading.Thread(target=self._supervise, daemon=True)
        self._go_on = queue.SimpleQueue[bool]()
        self._stops = queue.SimpleQueue[Cell | BaseException | None]()

    def advance(self) -> None:
        """Let it run until it asks for its next round, or ends."""
        if self._thread.ident is None:
            self._thread.start()
        else:
            self._go_on.put(True)
        stop = self._stops.get()
        if isinstance(stop, BaseException):
            raise stop
        self.cell = stop
        self.rounds += stop is None

    def abandon(self) -> None:
        """A child that is in the middle of a round ends when its runner is closed."""
        self._go_on.put(False)

    def _supervise(self) -> None:
        try:
            self._stops.put(self._time(self._wait_for_turn))
        except BaseException as error:
            self._stops.put(error)

    def _wait_for_turn(self, device: str | None, room: Room) -> None:
        if device == ROUND:
            self._stops.put(None)
            if not self._go_on.get():
                raise _Abandoned
