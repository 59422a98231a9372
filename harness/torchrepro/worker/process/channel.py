"""A child's line to the runner: JSON on a socket of its own, which prints cannot corrupt."""

from __future__ import annotations

import os
from typing import Any

from torchrepro.shared.messages import wire
from torchrepro.shared.messages.progress import Enter, Phase, Room
from torchrepro.shared.messages.server import CHANNEL_LOST


class Channel:
    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._descriptor = descriptor
        self._identity = os.fstat(descriptor).st_ino
        self._pid = os.getpid()

    def receive(self) -> Any:
        line = b""
        while not line.endswith(b"\n"):
            chunk = os.read(self._descriptor, 1 << 16)
            if not chunk:
                os._exit(CHANNEL_LOST)
            line += chunk
        return wire.loads(line)

    def enter(self, phase: Phase, device: str | None = None, room: Room = Room.BESIDE) -> None:
        self.send(Enter(phase, device, room))
        self.receive()

    def send(self, message: object) -> None:
        if os.getpid() != self._pid:
            os._exit(0)  # The case forked, and this copy must not speak for the cell.
        data = memoryview(wire.dumps(message))
        try:
            if os.fstat(self._descriptor).st_ino != self._identity:
                os._exit(CHANNEL_LOST)
            while data:
                data = data[os.write(self._descriptor, data) :]
        except OSError:
            os._exit(CHANNEL_LOST)
