"""Running the user's program under the recorder, on this process's own streams."""

from __future__ import annotations

import contextlib
import os
import subprocess
import time
from pathlib import Path

from torchrepro.features.capture import reading
from torchrepro.model.programs.commands import Command
from torchrepro.services import watching
from torchrepro.services.interpreter import Interpreter
from torchrepro.shared.codec import encode
from torchrepro.shared.logs.capture_log import OBSERVER, CaptureSettings
from torchrepro.shared.logs.watch_log import Settings

_GRACE_S = 3.0


def watch_settings(settings: CaptureSettings) -> Settings:
    every_call = settings.sync or settings.save_tensors
    observers = {OBSERVER: encode(settings)}
    return Settings(observers, settings.steps, every_call, os.getcwd(), every_function=True)


def run(
    interpreter: Interpreter, command: Command, folder: Path, settings: CaptureSettings
) -> tuple[int, bool]:
    """The program's status, negative for a signal, and whether it had to be stopped by force."""
    status, is_forced = 0, False

    def wait(process: subprocess.Popen[bytes]) -> int:
        nonlocal status, is_forced
        if settings.seconds is not None:
            is_forced = _stop_in_time(process, folder, settings.seconds)
        status = process.wait()
        return status

    watching.run(interpreter, command, watch_settings(settings), folder, wait=wait)
    return status, is_forced


def _stop_in_time(process: subprocess.Popen[bytes], folder: Path, seconds: float) -> bool:
    """The recorder stops it at its next call. Force is for one that hangs, or makes no more."""
    while process.poll() is None and not reading.recorded_process(folder):
        time.sleep(0.05)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(seconds + _GRACE_S)
        return False
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_GRACE_S)
    process.kill()
    return True
