"""Running an exported script as a stranger would, and whether it failed as its cell did."""

import os
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from torchrepro.model.cells.modes import TORCH_DEFAULTS
from torchrepro.model.cells.records import Cell
from torchrepro.services.execution.fork_server import DEFAULT_TIMEOUT_S
from torchrepro.services.execution.runner import Job, Runner
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.same_failure import Sameness, same_failure


@dataclass(frozen=True)
class ScriptTrial:
    reproduced: bool
    ending: str
    """How the script ended, in its own words."""


def time_limit(runner: Runner, job: Job) -> float:
    return runner.settings.timeout or job.time_limit


def saved_tensors(job: Job, script: str) -> list[Path]:
    """The file of a captured call's own tensors, if the script loads it."""
    path = Path(job.case.path).with_suffix(".tensors.pt")
    return [path] if path.exists() and "saved(" in script and path.name in script else []


def run_script(runner: Runner, job: Job, script: str, device: str, *, fresh: bool) -> Cell:
    """It runs in an empty folder and with torch's default flags, so it must set its own."""
    with tempfile.TemporaryDirectory(prefix="torchrepro-export-") as folder:
        path = Path(folder, "exported.py")
        path.write_text(script, encoding="utf-8")
        for each in saved_tensors(job, script):
            Path(folder, each.name).symlink_to(each)
        plain = replace(
            job.variant, fresh=fresh, devices=(device,), env={}, control=None, reaches={}
        )
        case = replace(job.case, path=str(path), is_script=True, variants=(plain,))
        whole = replace(runner.settings, timeout=3 * time_limit(runner, job) + DEFAULT_TIMEOUT_S)
        home = os.getcwd()
        os.chdir(folder)
        try:
            return runner.run(Job(case, plain, TORCH_DEFAULTS[device]), whole)
        finally:
            os.chdir(home)


def run(runner: Runner, job: Job, cell: Cell, script: str) -> ScriptTrial:
    seen = run_script(runner, job, script, job.mode.device, fresh=True)
    if seen.outcome is Outcome.CRASH and "Timeout (" in runner.output:  # faulthandler ended it.
        seen = replace(seen, outcome=Outcome.TIMEOUT, message="no end in time")
    elif seen.message == "SystemExit: 125":
        reason = runner.output.strip().split("\n")[-1]
        seen = replace(seen, outcome=Outcome.INCONCLUSIVE, message=reason or seen.message)
    return ScriptTrial(agrees(cell, seen), seen.message or "no failure")


def agrees(cell: Cell, script: Cell) -> bool:
    """A script can only raise, so its AssertionError starts with a wrong output, or `slow:`."""
    subjects = ["slow:"] if cell.outcome is Outcome.SLOW else [each.output for each in cell.faults]
    if subjects:
        starts = tuple(f"AssertionError: {each} " for each in subjects)
        return script.outcome is Outcome.WRONG and (script.message or "").startswith(starts)
    is_bare = cell.message == script.message == "AssertionError"
    has_no_phrase = is_bare or cell.outcome is Outcome.TIMEOUT
    return same_failure(cell, script, Sameness.RELATED if has_no_phrase else Sameness.SAME)
