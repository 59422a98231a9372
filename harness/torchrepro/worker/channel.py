"""A child's line to the runner: JSON on a socket of its own, which prints cannot corrupt."""

from __future__ import annotations

import json
import os
from typing import Any

CHANNEL_LOST = 121
"""A child's exit status when the case has closed this socket."""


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
        return json.loads(line)

    def tell(self, **facts: Any) -> None:
        """Report facts now, so that they outlive a later crash."""
        self._send({"facts": facts})

    def enter(self, phase: str, device: str | None = None, *, alone: bool = False) -> None:
        """Start a phase with a new time limit, once the runner has a turn on `device`."""
        self._send({"phase": phase, "device": device, "alone": alone})
        self.receive()

    def _send(self, message: dict[str, Any]) -> None:
        if os.getpid() != self._pid:
            os._exit(0)  # A case's own fork has come back into the harness.
        data = memoryview(json.dumps(message).encode() + b"\n")
        try:
            if os.fstat(self._descriptor).st_ino != self._identity:
                os._exit(CHANNEL_LOST)
            while data:
                data = data[os.write(self._descriptor, data) :]
        except OSError:
            os._exit(CHANNEL_LOST)
