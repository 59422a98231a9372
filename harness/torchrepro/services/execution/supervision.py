"""Watching a child through a task: its phases, its limits and its output."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import psutil

from torchrepro.services.execution.connection import (
    Connection,
    MessageReader,
    ServerLost,
    is_readable,
)
from torchrepro.shared.messages import wire
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.messages.progress import Enter, FirstCall, Phase, Proceed, Room
from torchrepro.shared.messages.server import Exited, Started
from torchrepro.shared.messages.tasks import Done, Tidied

WAITING = "waiting"
_TICK_S = 0.1
_START_S = 120
_TRACE_S = 900  # A profile of many small calls takes ten times as long to read as to make.
_TEARDOWN_S = 20
_KEPT_OUTPUT = 1 << 15

M = TypeVar("M")
Waiter = Callable[[str | None, Room], None]


@dataclass
class Transcript:
    """All that is known of one task, once its child is gone or idle."""

    messages: dict[type, object] = field(default_factory=dict)
    """The last message of each type."""
    phase: Phase = Phase.START
    status: int | None = None
    """The child's exit status, if it has ended."""
    is_shared: bool = False
    stopped_for: Outcome | None = None
    """`TIMEOUT` or `OOM`, if it was killed for passing a limit."""
    output: str = ""
    phases_s: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """Its time in each phase, and under `WAITING` that spent waiting for a turn."""

    def last(self, kind: type[M]) -> M | None:
        message = self.messages.get(kind)
        return message if isinstance(message, kind) else None

    @property
    def is_done(self) -> bool:
        return Done in self.messages

    @property
    def is_idle(self) -> bool:
        """Whether the child waits for another task."""
        tidied = self.last(Tidied)
        return bool(tidied and not tidied.left and self.status is None and not self.stopped_for)


@dataclass(frozen=True)
class Limits:
    seconds: float
    """Each phase may take this long. Waiting for a turn does not count."""
    memory_bytes: float


class Child:
    """The runner's end of one child. It is the only child of its connection while it lives."""

    def __init__(self, connection: Connection, *, fresh: bool, env: Mapping[str, str]) -> None:
        self.connection = connection
        self.pid: int | None = None
        self.status: int | None = None
        self.channel, far_channel = socket.socketpair()
        self.output, far_output = os.pipe()
        try:
            connection.spawn(far_channel.fileno(), far_output, fresh=fresh, env=dict(env))
        except BaseException:
            self.__exit__()
            raise
        finally:
            far_channel.close()
            os.close(far_output)

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *_: object) -> None:
        """It waits for the child's end, since its memory is free only then."""
        self.kill()
        with contextlib.suppress(ServerLost):
            while self.is_alive and self.connection.has_news(_TEARDOWN_S):
                self.read_server()
        self.channel.close()
        os.close(self.output)

    @property
    def is_alive(self) -> bool:
        return self.pid is not None and self.status is None

    def run(self, task: object, limits: Limits, wait_for_turn: Waiter) -> Transcript:
        """Until the child is gone, or idle."""
        return _Supervisor(self, limits, wait_for_turn).run(task)

    def read_server(self) -> None:
        try:
            messages = self.connection.read()
        except ServerLost:
            self._send_kill()
            self.pid = None  # Nobody will report its end, after which its number may be another's.
            raise
        for message in messages:
            if isinstance(message, Started):
                self.pid = message.pid
            elif isinstance(message, Exited):
                self.status = message.status

    def kill(self) -> None:
        with contextlib.suppress(ServerLost):  # An idle child may have ended long ago.
            if self.is_alive and self.connection.has_news(0):
                self.read_server()
        self._send_kill()

    def _send_kill(self) -> None:
        if self.pid is None or not self.is_alive:
            return
        with contextlib.suppress(psutil.Error):
            for descendant in psutil.Process(self.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    descendant.kill()
        for send in (os.killpg, os.kill):
            with contextlib.suppress(OSError):
                send(self.pid, signal.SIGKILL)


class _Supervisor:
    def __init__(self, child: Child, limits: Limits, wait_for_turn: Waiter) -> None:
        self._child = child
        self._limits = limits
        self._wait_for_turn = wait_for_turn
        self._transcript = Transcript()
        self._reader = MessageReader()
        self._tail = b""
        self._device: str | None = None
        self._since = self._checked = time.monotonic()
        self._deadline = self._since + max(_START_S, limits.seconds)
        self._oom_kills = _oom_kills()

    def run(self, task: object) -> Transcript:
        self._send(task)
        readers = {
            self._child.channel.fileno(): self._read_channel,
            self._child.output: self._read_output,
        }
        poll = select.poll()
        for descriptor in (*readers, self._child.connection.socket.fileno()):
            poll.register(descriptor, select.POLLIN)
        transcript = self._transcript
        while self._child.status is None and not transcript.is_idle:
            for descriptor, _ in poll.poll(_TICK_S * 1000):
                if descriptor not in readers:
                    self._child.read_server()
                elif not readers[descriptor]():
                    poll.unregister(descriptor)
            self._enforce_limits()
        for descriptor, read in readers.items():
            for _ in range(64):
                if not is_readable(descriptor) or not read():
                    break
        transcript.status = self._child.status
        killed = transcript.status == -signal.SIGKILL and not transcript.stopped_for
        if killed and _oom_kills() > self._oom_kills:
            transcript.stopped_for = Outcome.OOM
        transcript.output = self._tail.decode(errors="replace")
        self._count_time(self._transcript.phase.value)
        return transcript

    def _send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # A dead child is reported by the server.
            self._child.channel.sendall(wire.dumps(message))

    def _read_output(self) -> bool:
        data = os.read(self._child.output, 1 << 20)
        self._tail = (self._tail + data)[-_KEPT_OUTPUT:]
        return bool(data)

    def _read_channel(self) -> bool:
        try:
            data = self._child.channel.recv(1 << 16)
        except ConnectionError:
            return False
        for message in self._reader.feed(data):
            if isinstance(message, Enter) and self._child.status is None:
                self._enter(message.phase, message.device, message.room)
            self._transcript.messages[type(message)] = message
        if self._transcript.is_done and self._transcript.phase is not Phase.EXIT:
            self._enter_exit_phase()
        return bool(data)

    def _enter_exit_phase(self) -> None:
        self._count_time(self._transcript.phase.value)
        self._transcript.phase = Phase.EXIT
        self._deadline = min(self._deadline, time.monotonic() + _TEARDOWN_S)
        if self._device == "cuda":
            self._wait_for_turn(None, Room.BESIDE)  # Its context ends with no turn.

    def _count_time(self, phase: str) -> None:
        now = time.monotonic()
        self._transcript.phases_s[phase] += now - self._since
        self._since = now

    def _enter(self, phase: Phase, device: str | None, room: Room) -> None:
        self._count_time(self._transcript.phase.value)
        self._transcript.phase = phase
        self._device = device
        self._wait_for_turn(device, room)
        self._count_time(WAITING)
        seconds = self._limits.seconds
        if phase is Phase.QUEUE:
            seconds = float("inf")  # The cell ahead of it has a limit of its own.
        elif phase is Phase.TIMING:
            first = self._transcript.last(FirstCall)
            seconds += 6 * first.seconds if first else 0
        elif phase is Phase.TRACE:
            seconds = max(seconds, _TRACE_S)
        elif phase not in (Phase.REHEARSAL, Phase.SET_UP, Phase.STEP):
            seconds = max(seconds, _START_S)  # A short limit is meant for the case's own code.
        self._deadline = time.monotonic() + seconds
        self._send(Proceed())

    def _enforce_limits(self) -> None:
        now = time.monotonic()
        if (
            self._child.pid is None
            or self._child.status is not None
            or now - self._checked < _TICK_S
        ):
            return
        self._checked = now
        if self._transcript.stopped_for:
            self._child.kill()
        elif now > self._deadline:
            self._transcript.stopped_for = Outcome.TIMEOUT
            with contextlib.suppress(OSError):
                os.kill(self._child.pid, signal.SIGUSR1)  # It prints its stack, then is killed.
        elif _resident_bytes(self._child.pid) > self._limits.memory_bytes:
            self._transcript.stopped_for = Outcome.OOM
            self._child.kill()


def _resident_bytes(pid: int) -> int:
    try:
        return int(psutil.Process(pid).memory_info().rss)
    except psutil.Error:
        return 0


def _oom_kills() -> int:
    with contextlib.suppress(OSError), open("/proc/vmstat") as file:
        return int(file.read().partition("\noom_kill ")[2].partition("\n")[0] or 0)
    return 0
