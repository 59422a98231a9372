"""A worker's long-lived children, one on each fork server, replaced when they die."""

import contextlib
import os
import signal

from torchrepro.services.execution import turns
from torchrepro.services.execution.connection import ServerLost
from torchrepro.services.execution.runner import Runner
from torchrepro.services.execution.supervision import Child, Limits, Transcript
from torchrepro.shared.messages.fuzzing import FuzzTask
from torchrepro.shared.messages.progress import Room
from torchrepro.shared.messages.stacks import Device, Mode


class FuzzChildren:
    def __init__(self, runner: Runner, number: int = 0) -> None:
        """`number` chooses the GPU."""
        self._runner = runner
        self._number = number
        self._living: dict[tuple[str, bool], Child] = {}

    def device(self, mode: Mode) -> Device:
        devices = self._runner.machine.devices(mode.device)
        return devices[self._number % len(devices)]

    def run(self, task: FuzzTask, mode: Mode, seconds: float, gib: float) -> Transcript:
        """The task shares its device with cells, but not with one that is being timed."""
        device = self.device(mode)
        most_gib = min(max(4 * gib, 8), 0.9 * self._runner.machine.host.total_gib)
        with turns.reserve([device], gib), turns.of_cell({mode.device: device}) as take_turn:
            take_turn(mode.device, Room.BESIDE)
            try:
                limits = Limits(seconds, most_gib * 2**30)
                transcript = self._child(mode).run(task, limits, lambda *_: None)
            except ServerLost:
                transcript = Transcript()
        if not transcript.is_idle:
            self.end(mode)
        return transcript

    def end(self, mode: Mode) -> None:
        """The mode's next task gets a new child."""
        self._end((mode.device, mode.compiled))

    def close(self) -> None:
        for kind in list(self._living):
            self._end(kind)

    def interrupt(self) -> None:
        """From another thread, so that the one in `run` returns."""
        for child in list(self._living.values()):
            if child.is_alive and child.pid:
                with contextlib.suppress(OSError):
                    os.kill(child.pid, signal.SIGKILL)

    def _end(self, kind: tuple[str, bool]) -> None:
        if child := self._living.pop(kind, None):
            child.__exit__()
            child.connection.close()

    def _child(self, mode: Mode) -> Child:
        kind = (mode.device, mode.compiled)
        if kind not in self._living:
            self._living[kind] = Child(
                self._runner.server_for(mode).new_connection(),
                fresh=not self._runner.machine.can_fork,
                env={"CUDA_VISIBLE_DEVICES": self.device(mode).selector},
            )
        return self._living[kind]
