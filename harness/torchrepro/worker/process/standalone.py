"""The end of an exported script: run its one cell here, and fail as the cell fails."""

from __future__ import annotations

import faulthandler
import json
import os
import subprocess
import sys
import tempfile
from typing import Any

from torchrepro.shared.messages.outcomes import Outcome, Result
from torchrepro.shared.messages.progress import Phase, Room, Timing
from torchrepro.shared.messages.stacks import Mode
from torchrepro.shared.messages.tasks import CellTask
from torchrepro.worker.process import cell

_MEASURES = {"time": "median_s", "first": "first_s", "memory": "peak_bytes", "kernels": "device_s"}


class _LocalReporter:
    """Stands in for the channel to a runner."""

    def __init__(self, timeout: float | None) -> None:
        self.last: dict[type, Any] = {}
        self.error: BaseException | None = None
        self._timeout = timeout

    def send(self, message: object) -> None:
        self.last[type(message)] = message
        if isinstance(message, Result):
            self.error = sys.exc_info()[1]

    def enter(self, phase: Phase, device: str | None = None, room: Room = Room.BESIDE) -> None:
        faulthandler.cancel_dump_traceback_later()
        if self._timeout and phase in (Phase.SET_UP, Phase.STEP):
            faulthandler.dump_traceback_later(self._timeout, exit=True, file=sys.__stderr__ or 2)


def reproduce(path: str, task: dict[str, Any]) -> None:
    path, control = os.path.abspath(path), task.pop("control")
    if sys.argv[1:] == ["--control"]:
        said = _run(path, **{**task, "variant": control["variant"], "check": False})
        print("\n" + json.dumps(vars(said[Timing])))
        return
    said = _run(path, **task)
    if control:
        # The control gets its own process, since a process has one first call and one peak.
        lines = subprocess.check_output([sys.executable, path, "--control"], text=True)
        for measure, floor in control["floors"].items():
            key = _MEASURES[measure]
            mine, theirs = getattr(said[Timing], key), json.loads(lines.splitlines()[-1])[key]
            if None not in (mine, theirs) and mine > control["ratio"] * max(theirs, floor):
                raise AssertionError(f"slow: {key} is {mine}, and {theirs} in {control['variant']}")
    checked = said[Result].checked
    print("No failure." if checked else "No failure, though not all values were checked.")


def _run(path: str, timeout: float | None, mode: dict[str, Any], **task: Any) -> dict[type, Any]:
    messages = _LocalReporter(timeout)
    with tempfile.TemporaryDirectory() as folder:
        reference = os.path.join(folder, "right")
        cell.run(messages, CellTask(path, mode=Mode(**mode), reference_path=reference, **task))
    faulthandler.cancel_dump_traceback_later()
    result: Result = messages.last[Result]
    if not result.outcome.ran:
        print("Nothing can be said:", result.message, file=sys.stderr)
        sys.exit(125)
    if messages.error is not None:
        raise messages.error
    if result.outcome is Outcome.WRONG:
        raise AssertionError(result.message)
    return messages.last
