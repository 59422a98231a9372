"""Running a user's command with each of its Python processes watched, and reading their logs."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from torchrepro.model.programs import watched_runs
from torchrepro.model.programs.commands import Command, Form
from torchrepro.model.programs.watched_runs import Ending, Process
from torchrepro.services.execution import machine
from torchrepro.services.interpreter import Interpreter
from torchrepro.services.programs import launching
from torchrepro.services.programs.workspaces import scratch_folder as scratch_folder
from torchrepro.shared import codec
from torchrepro.shared.calls.reasons import Reason, Unchecked
from torchrepro.shared.folder_view import FolderView
from torchrepro.shared.logs import watch_log
from torchrepro.shared.logs.watch_log import Activity, Settings

_FORWARDED = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT)
_ENDING = (signal.SIGINT, signal.SIGTERM)
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "busybox")
_POLL_S = 0.25
"""Importing torch takes longer."""
_GRACE_S = 10


def run(
    interpreter: Interpreter,
    command: Command,
    settings: Settings,
    folder: Path,
    *,
    kinds: Iterable[type] = (),
    env: Mapping[str, str] | None = None,
    wait: Callable[[subprocess.Popen[bytes]], int] = subprocess.Popen.wait,
    view: FolderView | None = None,
    **streams: Any,
) -> tuple[tuple[Process, ...], Ending]:
    """`kinds` are the observers' entries, and `streams` the `stdin`, `stdout` and `stderr`."""
    is_own = interpreter.python == sys.executable
    variables = {**os.environ, **interpreter.env} if is_own else interpreter.environment()
    variables.update(env or {})
    variables.update(
        prepare(folder, replace(settings, root=view.cwd) if view else settings, variables)
    )
    child = launching.start(
        interpreter, command, variables, folder, view=view, close_fds=False, **streams
    )
    unwatched: dict[int, Process] = {}

    def wait_for_launcher(child: subprocess.Popen[bytes]) -> int:
        with contextlib.suppress(FileExistsError):  # No Python that a shell starts is the command.
            os.symlink(str(child.pid), folder / watch_log.FIRST)
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return child.wait(_POLL_S)
            unwatched.update({each.pid: each for each in _unwatched(child.pid, folder)})

    status, interrupted = _wait(child, wait_for_launcher if command.form is Form.PROGRAM else wait)
    processes = (*read(folder, kinds), *unwatched.values())
    return processes, _redacted(watched_runs.ending(processes, status, interrupted=interrupted))


def _redacted(ending: Ending) -> Ending:
    """An error may quote anything that the program was given."""
    redact = machine.redactor().text
    failure = ending.failure and replace(ending.failure, message=redact(ending.failure.message))
    return replace(ending, failure=failure, casualty=ending.casualty and redact(ending.casualty))


def prepare(folder: Path, settings: Settings, variables: Mapping[str, str]) -> dict[str, str]:
    """The variables to add, under which a new Python process is watched."""
    (folder / watch_log.SETTINGS_FILE).write_text(json.dumps(codec.encode(settings)))
    path = launching.leading(launching.STARTUP, variables.get("PYTHONPATH"))
    # `bisect` may be running this check, and has another entry for the processes of its command.
    entry = {"TORCHREPRO_ENTRY": "watched"} if "TORCHREPRO_ENTRY" in variables else {}
    return {watch_log.FOLDER_VARIABLE: str(folder), "PYTHONPATH": path, **entry}


def read(folder: Path, kinds: Iterable[type] = ()) -> tuple[Process, ...]:
    """In the order in which they last wrote."""
    known = (*watch_log.ENTRIES, *kinds)
    logs = sorted(folder.glob("*" + watch_log.LOG), key=lambda path: path.stat().st_mtime_ns)
    return tuple(filter(None, (_process(path, known) for path in logs)))


def entries_in(log: Path, kinds: Iterable[type]) -> list[Any]:
    known = {kind.__name__: kind for kind in kinds}
    entries: list[Any] = []
    for line in log.read_bytes().splitlines():
        with contextlib.suppress(ValueError):  # A kill or a full disk can cut the last line.
            fields = json.loads(line)
            if fields["type"] in known:
                entries.append(codec.decode(known[fields["type"]], fields))
    return entries


def _process(log: Path, kinds: Iterable[type]) -> Process | None:
    entries = entries_in(log, kinds)
    if not entries:
        return None
    slots = log.with_suffix(watch_log.SLOTS).read_bytes()
    threads = [each[1:] for each in sorted(watch_log.SLOT.iter_unpack(slots[:-1]))]
    busy = tuple((Activity(activity), number) for activity, number in threads if activity)
    finished = [number for activity, number in threads if not activity] or [0]
    fatal = log.with_suffix(watch_log.FATAL)
    account = fatal.read_text(errors="replace") if fatal.exists() else ""
    return Process(entries[0], tuple(entries[1:]), busy, account, bool(slots[-1]), finished[-1])


def _unwatched(pid: int, folder: Path) -> Iterator[Process]:
    """Those with torch and no log. A watched process answers for its own children."""
    if any(folder.glob(f"{pid}-*{watch_log.SLOTS}")):
        return
    with contextlib.suppress(psutil.Error, OSError):
        process = psutil.Process(pid)
        if b"/libtorch_cpu" in Path(f"/proc/{pid}/maps").read_bytes():
            scripts = (Path(each).name for each in process.cmdline() if each.endswith(".py"))
            gap = watch_log.Unseen(
                next(scripts, process.name()), Unchecked(Reason.UNWATCHED_PROCESS)
            )
            yield Process(watch_log.Began(pid, is_main=False), (gap,))
            return
        for each in process.children():
            yield from _unwatched(each.pid, folder)


def _wait(
    child: subprocess.Popen[bytes], wait: Callable[[subprocess.Popen[bytes]], int]
) -> tuple[int, bool]:
    """Its status, and whether the user asked it to end."""
    received, asked_to_end = [], []

    def forward(number: int, _: object) -> None:
        received.append(number)
        others = list(_under_shells(child.pid)) if number in _ENDING else []
        asked_to_end.extend(others)
        if number != signal.SIGINT or not _has_terminal():  # Ctrl-C has reached them already.
            child.send_signal(number)
            for each in others:
                with contextlib.suppress(psutil.Error):
                    each.send_signal(number)

    with contextlib.ExitStack() as undo:
        for number in _FORWARDED:
            undo.callback(signal.signal, number, signal.signal(number, forward))
        status = wait(child)
    psutil.wait_procs(asked_to_end, timeout=_GRACE_S)
    return status, any(each in _ENDING for each in received)


def _under_shells(pid: int) -> Iterator[psutil.Process]:
    """A shell passes no signal on to what it runs."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        for each in process.children() if Path(process.exe()).name in _SHELLS else ():
            yield each
            yield from _under_shells(each.pid)


def _has_terminal() -> bool:
    for descriptor in (0, 1, 2):
        with contextlib.suppress(OSError):
            return os.tcgetpgrp(descriptor) == os.getpgrp()
    return False
