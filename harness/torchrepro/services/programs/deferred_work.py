"""Doing the work that a watched program's checker left for a process of its own."""

import contextlib
import subprocess
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torchrepro.model.programs.watched_runs import Process
from torchrepro.services.execution import connection
from torchrepro.services.interpreter import Interpreter
from torchrepro.services.programs import watching
from torchrepro.shared.logs import check_log

_MOST_S = 240.0


def done(processes: Sequence[Process], interpreter: Interpreter) -> list[Process]:
    """Each with the entries that its work has given. Ctrl-C leaves the rest undone."""
    deadline = time.monotonic() + _MOST_S
    jobs = [each.file for process in processes for each in process.all(check_log.Deferred)]
    with contextlib.suppress(KeyboardInterrupt, subprocess.TimeoutExpired):
        while jobs:
            subprocess.run(
                [interpreter.python, str(connection.BOOT), "investigating", *jobs],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                env=connection.with_defaults(interpreter.environment()),
                timeout=deadline - time.monotonic(),
            )
            # A job that crashed its process has a log. If the first has none, nothing can run.
            is_working = _log(jobs[0]).exists()
            jobs = [each for each in jobs if is_working and not _log(each).exists()]
    return [replace(each, entries=(*each.entries, *_entries(each))) for each in processes]


def _entries(process: Process) -> list[object]:
    logs = (_log(each.file) for each in process.all(check_log.Deferred))
    return [e for log in logs if log.exists() for e in watching.entries_in(log, check_log.ENTRIES)]


def _log(job: str) -> Path:
    return Path(job + check_log.JOB_LOG)
