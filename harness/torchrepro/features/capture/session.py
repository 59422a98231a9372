"""One capture from start to end: running the program, and the files that it leaves."""

import contextlib
import os
import shutil
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from torchrepro.features.capture import casefile, explanation, reading
from torchrepro.model import text
from torchrepro.model.advisories import symptoms
from torchrepro.model.call_cases import recorded
from torchrepro.model.errors import UserError
from torchrepro.model.programs import watched_runs
from torchrepro.model.programs.commands import Command
from torchrepro.model.programs.recordings import CallEnding, FailedCall, Recording
from torchrepro.services import advisory_files, case_files, catalog, files
from torchrepro.services.execution import machine
from torchrepro.services.interpreter import Interpreter
from torchrepro.services.programs import watching
from torchrepro.shared.codec import encode
from torchrepro.shared.logs.capture_log import OBSERVER, CaptureSettings
from torchrepro.shared.logs.watch_log import Settings

_GRACE_S = 3.0
_MOST_SIMILAR = 4


def watch_settings(settings: CaptureSettings) -> Settings:
    every_call = settings.sync or settings.save_tensors
    observers = {OBSERVER: encode(settings)}
    return Settings(observers, settings.steps, every_call, os.getcwd(), every_function=True)


def record(
    interpreter: Interpreter, command: Command, folder: Path, settings: CaptureSettings
) -> tuple[Recording, int]:
    """With the program's status: negative for a signal, and 0 if it was stopped by force."""
    status, was_forced = 0, False

    def wait(process: subprocess.Popen[bytes]) -> int:
        nonlocal status, was_forced
        if settings.seconds is not None:
            was_forced = _stop_in_time(process, folder, settings.seconds)
        status = process.wait()
        return status

    watching.run(interpreter, command, watch_settings(settings), folder, wait=wait)
    death = watched_runs.death(status) if status else None
    return reading.read(folder, settings, death, was_forced=was_forced), 0 if was_forced else status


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


def prepare(out: Path) -> contextlib.AbstractContextManager[Path]:
    """Refuse an output that cannot be written, before the program runs. Give a scratch folder."""
    if out.suffix != ".py":
        raise UserError(f"{out}: the output is a case file, such as case_model.py")
    files.claim(out, casefile.MARK, "capture")
    return watching.scratch_folder()


def finish(
    recording: Recording, out: Path, program: str, *, sync: bool, stack: Sequence[str] = ()
) -> str:
    """Write the case file and any saved tensors, and give the report."""
    tensors = None
    if recording.failure and recording.failure.tensors:
        tensors = out.with_suffix(".tensors.pt")
        shutil.move(recording.failure.tensors, tensors)
    if recording.calls:
        redact = machine.redactor([out.absolute().parent]).text
        name = tensors.name if tensors else None
        files.replace_text(out, casefile.render(recording, redact(program), name, redact))
    alike = _similar_cases(recording.failure)
    saved = str(tensors) if tensors else None
    return "\n".join(explanation.report(recording, str(out), saved, alike, sync, stack))


def _similar_cases(failure: FailedCall | None) -> list[str]:
    """A line for each bundled case with the same symptom, those of the same operator first."""
    if failure is None:
        return []
    words = "NaN" if failure.ending is CallEnding.NAN else failure.message
    bundled = (case_files.as_written(path, name) for name, path in catalog.bundled().items())
    found = symptoms.matching(words, map(advisory_files.with_seen, bundled))
    name, family = recorded.name(failure.call), recorded.family(failure.call)
    if failure.ending in (CallEnding.NAN, CallEnding.DIED):  # These mean little across families.
        found = [case for case in found if case.family == family]
        found = [case for case in found if name in case.name] or found
    found.sort(key=lambda case: (name not in case.name, case.family != family))
    lines = [f"{case.name}: {' '.join(case.trigger.split())}" for case in found]
    return text.at_most(_MOST_SIMILAR, lines)
