"""Running the user's program under the recorder, on this process's own streams."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from torchrepro.calls import LOG_FILE, CaptureSettings
from torchrepro.codec import encode
from torchrepro.model.errors import StackError
from torchrepro.services.execution.connection import BOOT
from torchrepro.services.interpreter import Interpreter

_GRACE_S = 3.0
_FORWARDED = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT)


def run(
    interpreter: Interpreter, command: Sequence[str], folder: Path, settings: CaptureSettings
) -> tuple[int, bool]:
    """The program's status, negative for a signal, and whether it had to be stopped by force."""
    words = [str(BOOT), "capture", str(folder), json.dumps(encode(settings)), *command]
    is_own = interpreter.python == sys.executable
    try:
        process = subprocess.Popen(
            [interpreter.python, *words],
            env={**os.environ, **interpreter.env} if is_own else interpreter.environment(),
            close_fds=False,
        )
    except OSError as error:
        raise StackError(f"{interpreter.python}: cannot be run: {error.strerror}") from None

    def forward(number: int, _: object) -> None:
        if number != signal.SIGINT or not _has_terminal():  # Ctrl-C has reached it already.
            process.send_signal(number)

    with contextlib.ExitStack() as undo:
        for number in _FORWARDED:
            undo.callback(signal.signal, number, signal.signal(number, forward))
        if settings.seconds is None:
            return process.wait(), False
        while process.poll() is None and not (folder / LOG_FILE).exists():
            time.sleep(0.05)
        # The recorder stops it at its next call. Force is for one that hangs, or makes no more.
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.wait(settings.seconds + _GRACE_S), False
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_S)
        process.kill()
        return process.wait(), True


def death(status: int) -> str | None:
    if status >= 0:
        return f"exited with status {status}" if status else None
    try:
        return f"killed by {signal.Signals(-status).name}"
    except ValueError:
        return f"killed by signal {-status}"


def _has_terminal() -> bool:
    for descriptor in (0, 1, 2):
        with contextlib.suppress(OSError):
            return os.tcgetpgrp(descriptor) == os.getpgrp()
    return False
