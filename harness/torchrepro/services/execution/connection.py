"""A client's connection to the run's one fork server, which it starts when there is none."""

import contextlib
import os
import select
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import torchrepro
from torchrepro.model.errors import StackError
from torchrepro.services import cache, locks
from torchrepro.services.interpreter import Interpreter
from torchrepro.shared.messages import wire
from torchrepro.shared.messages.progress import COMPILING_S
from torchrepro.shared.messages.server import BYTECODE, COMPILES_ON, Spawn

BOOT = Path(torchrepro.__file__).resolve().parent / "worker" / "boot.py"
_START_S = 300
_STALE_S = 3600
_LONGEST_SOCKET_PATH = 100


class ServerLost(Exception):
    """The fork server died, which says nothing of the cell that was running."""


def session_folder(session: str) -> Path:
    """Where a run's clients meet. A socket's path must be short, and TMPDIR may not be."""
    name = f"torchrepro-{session}"
    folder = Path(tempfile.gettempdir(), name)
    fits = len(os.fsencode(folder / "socket")) <= _LONGEST_SOCKET_PATH
    return folder if fits else Path("/tmp", name)


def _sweep(beside: Path) -> None:
    """Remove the folders, with their cached references, that killed servers left long ago."""
    for folder in beside.parent.glob("torchrepro-" + "[0-9a-f]" * 12 + "*"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
            status = folder.lstat()
            old = status.st_uid == os.getuid() and time.time() - status.st_mtime > _STALE_S
            if old and folder != beside and probe.connect_ex(str(folder / "socket")):
                shutil.rmtree(folder)


def is_readable(descriptor: int, within_s: float = 0) -> bool:
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(within_s * 1000))


class MessageReader:
    """Cuts a stream of bytes into messages."""

    def __init__(self) -> None:
        self._buffer = b""

    def feed(self, data: bytes) -> list[Any]:
        *lines, self._buffer = (self._buffer + data).split(b"\n")
        messages = []
        for line in lines:
            with contextlib.suppress(ValueError):  # A case may write to descriptors not its own.
                messages.append(wire.loads(line))
        return messages


class Connection:
    def __init__(self, interpreter: Interpreter, folder: Path) -> None:
        self._interpreter = interpreter
        self._folder = folder
        self._started: subprocess.Popen[bytes] | None = None
        self._reader = MessageReader()
        for last_try in (False, False, False, True):
            try:
                self.socket = self._connect()
                return
            except (ServerLost, FileNotFoundError):  # The server was just shutting down.
                if last_try:
                    raise StackError(f"{interpreter.python}: the fork server keeps dying") from None

    def spawn(self, channel: int, output: int, *, fresh: bool, env: dict[str, str]) -> None:
        request = Spawn(fresh, env, os.getcwd())
        try:
            socket.send_fds(self.socket, [wire.dumps(request)], [channel, output])
        except OSError:
            raise ServerLost from None

    def has_news(self, within_s: float) -> bool:
        return is_readable(self.socket.fileno(), within_s)

    def read(self) -> list[Any]:
        with contextlib.suppress(ConnectionError):
            if data := self.socket.recv(1 << 16):
                return self._reader.feed(data)
        raise ServerLost

    def close(self) -> None:
        self.socket.close()
        if self._started is not None:
            # It outlives this client if others are still connected.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._started.wait(0.2)

    def _connect(self) -> socket.socket:
        address = str(locks.private_folder(self._folder) / "socket")
        with contextlib.ExitStack() as on_failure, locks.locked(self._folder / "start.lock"):
            client = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            if client.connect_ex(address):
                self._start(address, client)
            seconds = _START_S + (COMPILING_S if COMPILES_ON in self._interpreter.env else 0)
            client.settimeout(seconds)
            try:
                greeting = client.recv(1 << 16)
            except ConnectionError:
                greeting = b""
            except TimeoutError:
                self._stop()
                raise StackError(
                    f"{self._interpreter.python}: torch did not import within {seconds:g} s"
                ) from None
            except KeyboardInterrupt:
                self._stop()
                raise
            if not greeting:
                raise self._why_it_died()
            client.settimeout(None)
            on_failure.pop_all()
        return client

    def _start(self, address: str, client: socket.socket) -> None:
        _sweep(self._folder)
        Path(address).unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as listener, (self._folder / "log").open("wb") as log:
            listener.bind(address)
            listener.listen(128)
            # The client connects first, so the server cannot wait for one that has since died.
            client.connect(address)
            command = [str(BOOT), "server", str(listener.fileno()), str(self._folder)]
            try:
                self._started = subprocess.Popen(
                    [self._interpreter.python, "-u", *command],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=with_defaults(self._interpreter.environment()),
                    pass_fds=[listener.fileno()],
                    start_new_session=True,  # Ctrl-C reaches its clients, who then hang up.
                )
            except OSError as error:
                shutil.rmtree(self._folder, ignore_errors=True)
                message = f"{self._interpreter.python}: cannot be run: {error.strerror}"
                raise StackError(message) from None

    def _stop(self) -> None:
        if self._started is not None:
            self._started.kill()
            self._started.wait()
            shutil.rmtree(self._folder, ignore_errors=True)

    def _why_it_died(self) -> Exception:
        started, self._started = self._started, None
        if started is None or started.wait() in (-9, -15):
            return ServerLost()
        said = (self._folder / "log").read_text(errors="replace").strip()
        shutil.rmtree(self._folder, ignore_errors=True)
        cause = said[said.rfind("torch does not import") :] if "torch does not" in said else ""
        cause = cause or f"it ended with status {started.returncode} before torch was imported"
        if "No module named 'torch'" in cause:
            cause += ". Install it there, or name another with --python (in pytest, --repro-python)"
        elif said and said not in cause and "torch does not" not in cause:
            cause += ": " + said.splitlines()[-1]
        return StackError(f"{self._interpreter.python}: {cause}")


def with_defaults(variables: dict[str, str]) -> dict[str, str]:
    # An idle OpenMP thread spins for milliseconds, on a core that another cell is waiting for.
    spins = {} if "OMP_WAIT_POLICY" in variables else {"GOMP_SPINCOUNT": "10000"}
    return {BYTECODE: str(cache.root() / "bytecode"), **spins, **variables}
