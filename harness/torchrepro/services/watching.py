"""Running a user's command with each of its Python processes watched, and reading their logs."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torchrepro.model.errors import StackError
from torchrepro.model.programs import watched_runs
from torchrepro.model.programs.commands import Command
from torchrepro.model.programs.watched_runs import Ending, Process
from torchrepro.services.interpreter import Interpreter
from torchrepro.shared import codec
from torchrepro.shared.logs import watch_log
from torchrepro.shared.logs.watch_log import Activity, Settings

STARTUP = Path(__file__).parent.parent / "worker" / "startup"
_FORWARDED = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT)


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="torchrepro-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def run(
    interpreter: Interpreter,
    command: Command,
    settings: Settings,
    folder: Path,
    *,
    kinds: Iterable[type] = (),
    env: Mapping[str, str] | None = None,
    wait: Callable[[subprocess.Popen[bytes]], int] = subprocess.Popen.wait,
    **streams: Any,
) -> tuple[tuple[Process, ...], Ending]:
    """`kinds` are the observers' entries, and `streams` the `stdin`, `stdout` and `stderr`."""
    is_own = interpreter.python == sys.executable
    variables = {**os.environ, **interpreter.env} if is_own else interpreter.environment()
    variables.update(env or {})
    variables.update(prepare(folder, settings, variables))
    try:
        child = subprocess.Popen(
            [interpreter.python, *command.words], env=variables, close_fds=False, **streams
        )
    except OSError as error:
        raise StackError(f"{interpreter.python}: cannot be run: {error.strerror}") from None
    status, interrupted = _wait(child, wait)
    processes = read(folder, kinds)
    return processes, watched_runs.ending(processes, status, interrupted=interrupted)


def prepare(folder: Path, settings: Settings, variables: Mapping[str, str]) -> dict[str, str]:
    """The variables to add, under which a new Python process is watched."""
    (folder / watch_log.SETTINGS_FILE).write_text(json.dumps(codec.encode(settings)))
    path = os.pathsep.join(filter(None, [str(STARTUP), variables.get("PYTHONPATH")]))
    return {watch_log.FOLDER_VARIABLE: str(folder), "PYTHONPATH": path}


def read(folder: Path, kinds: Iterable[type] = ()) -> tuple[Process, ...]:
    """In the order in which they last wrote."""
    known = {kind.__name__: kind for kind in (*watch_log.ENTRIES, *kinds)}
    logs = sorted(folder.glob("*" + watch_log.LOG), key=lambda path: path.stat().st_mtime_ns)
    return tuple(filter(None, (_process(path, known) for path in logs)))


def _process(log: Path, kinds: Mapping[str, type]) -> Process | None:
    entries: list[Any] = []
    for line in log.read_bytes().splitlines():
        with contextlib.suppress(ValueError):  # A kill or a full disk can cut the last line.
            fields = json.loads(line)
            if fields["type"] in kinds:
                entries.append(codec.decode(kinds[fields["type"]], fields))
    if not entries:
        return None
    slots = log.with_suffix(watch_log.SLOTS).read_bytes()
    threads = [each[1:] for each in sorted(watch_log.SLOT.iter_unpack(slots[:-1]))]
    busy = tuple((Activity(activity), number) for activity, number in threads if activity)
    finished = [number for activity, number in threads if not activity] or [0]
    fatal = log.with_suffix(watch_log.FATAL)
    account = fatal.read_text(errors="replace") if fatal.exists() else ""
    return Process(entries[0], tuple(entries[1:]), busy, account, bool(slots[-1]), finished[-1])


def _wait(
    child: subprocess.Popen[bytes], wait: Callable[[subprocess.Popen[bytes]], int]
) -> tuple[int, bool]:
    """Its status, and whether the user asked it to end."""
    received = []

    def forward(number: int, _: object) -> None:
        received.append(number)
        if number != signal.SIGINT or not _has_terminal():  # Ctrl-C has reached it already.
            child.send_signal(number)

    with contextlib.ExitStack() as undo:
        for number in _FORWARDED:
            undo.callback(signal.signal, number, signal.signal(number, forward))
        return wait(child), not {signal.SIGINT, signal.SIGTERM}.isdisjoint(received)


def _has_terminal() -> bool:
    for descriptor in (0, 1, 2):
        with contextlib.suppress(OSError):
            return os.tcgetpgrp(descriptor) == os.getpgrp()
    return False
