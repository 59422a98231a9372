"""One runner's long-lived children: at most one for each mode, idle between its cells."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace

from torchrepro.services.execution import turns
from torchrepro.services.execution.fork_server import ForkServer
from torchrepro.services.execution.supervision import Child, Limits, Transcript, Waiter
from torchrepro.shared.messages.progress import Phase
from torchrepro.shared.messages.stacks import Device, Mode
from torchrepro.shared.messages.tasks import CellTask


@dataclass
class _Kept:
    child: Child
    device: Device
    terms: object
    """All that a cell must have in common with the earlier ones, besides its mode."""
    resources: contextlib.ExitStack
    claim: turns.IdleClaim | None = None
    """Once it has run a cell."""

    def end(self) -> None:
        self.resources.close()
        if self.claim:
            self.claim.withdraw()


class SharedChildren:
    """Each child has a connection of its own, so the server kills it when this client is gone."""

    def __init__(self, server: ForkServer) -> None:
        self._server = server
        self._idle: dict[Mode, _Kept] = {}

    def device_of(self, mode: Mode) -> Device | None:
        return self._idle[mode].device if mode in self._idle else None

    def execute(
        self,
        task: CellTask,
        limits: Limits,
        device: Device,
        env: Mapping[str, str],
        wait_for_turn: Waiter,
    ) -> Transcript:
        """In the mode's idle child if that fits, or else in a new one.

        The caller holds a reservation on `device`, which covers the child until it is idle again.
        """
        terms = (device, dict(env), os.getcwd(), task.timed)
        if kept := self._idle.pop(task.mode, None):
            if kept.claim and kept.claim.withdraw() and kept.terms == terms:
                transcript = self._run(kept, task, limits, wait_for_turn)
                # A child that was killed while it was idle says nothing of this cell.
                if transcript.phase is not Phase.START:
                    return transcript
            kept.end()
        with contextlib.ExitStack() as resources:
            connection = resources.enter_context(contextlib.closing(self._server.new_connection()))
            child = resources.enter_context(Child(connection, fresh=False, env=env))
            kept = _Kept(child, device, terms, resources.pop_all())
        return self._run(kept, task, limits, wait_for_turn)

    def end(self, mode: Mode) -> None:
        if kept := self._idle.pop(mode, None):
            kept.end()

    def close(self) -> None:
        for kept in self._idle.values():
            kept.child.kill()  # They end side by side.
        for mode in list(self._idle):
            self.end(mode)

    def _run(self, kept: _Kept, task: CellTask, limits: Limits, wait: Waiter) -> Transcript:
        with contextlib.ExitStack() as unless_idle:
            unless_idle.callback(kept.end)
            # On a GPU even a process's first cell may be rehearsed, which changes its first call.
            is_shared = kept.claim is not None or task.mode.device == "cuda"
            transcript = kept.child.run(replace(task, shares=True), limits, wait)
            transcript.is_shared = is_shared
            if transcript.is_idle and kept.child.pid:
                kept.claim = turns.IdleClaim(kept.device, kept.child.pid)
                self._idle[task.mode] = kept
                unless_idle.pop_all()
        return transcript
