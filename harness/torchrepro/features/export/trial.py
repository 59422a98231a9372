"""Running an exported script as a stranger would, and whether it failed as its cell did."""

from __future__ import annotations

import dataclasses
import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torchrepro.model import shrinking
from torchrepro.model.modes import MODES
from torchrepro.model.records import Cell
from torchrepro.protocol import Outcome, OutputError
from torchrepro.services.execution.fork_server import DEFAULT_TIMEOUT_S
from torchrepro.services.execution.runner import Job, Runner

_NUMBER = r"([\d.]+(?:e[+-]?\d+)?|inf)"
_AMOUNTS = re.compile(rf"(?:overall error|off by) {_NUMBER}[ ,][^:]*?worst (?:element )?{_NUMBER}")
_NEAR = 5
_TORCH_DEFAULTS = {"cpu": "cpu-onednn", "cuda": "cuda-cudnn-default"}


@dataclass(frozen=True)
class Trial:
    reproduced: bool
    ending: str
    """How the script ended, in its own words."""


def run(runner: Runner, job: Job, cell: Cell, script: str, beside: Sequence[Path]) -> Trial:
    """In a new interpreter and an empty folder, with default flags: it must set its own."""
    limit = runner.settings.timeout or job.variant.timeout or DEFAULT_TIMEOUT_S
    with tempfile.TemporaryDirectory(prefix="torchrepro-export-") as folder:
        path = Path(folder, "exported.py")
        path.write_text(script, encoding="utf-8")
        for each in beside:
            shutil.copy(each, folder)
        plain = dataclasses.replace(job.variant, fresh=True, env={}, control=None, reaches={})
        case = dataclasses.replace(job.case, path=str(path), is_script=True, variants=(plain,))
        whole = dataclasses.replace(runner.settings, timeout=3 * limit + DEFAULT_TIMEOUT_S)
        home = os.getcwd()
        os.chdir(folder)
        try:
            seen = runner.run(Job(case, plain, MODES[_TORCH_DEFAULTS[job.mode.device]]), whole)
        finally:
            os.chdir(home)
    if seen.outcome is Outcome.CRASH and "Timeout (" in runner.output:
        seen = dataclasses.replace(seen, outcome=Outcome.TIMEOUT, message="no end in time")
    elif said := re.search("Nothing can be said: .*", runner.output):
        seen = dataclasses.replace(seen, outcome=Outcome.INCONCLUSIVE, message=said[0])
    return Trial(agrees(cell, seen), seen.message or "no failure")


def agrees(cell: Cell, script: Cell) -> bool:
    """A script can only raise, so `wrong` and `slow` are read from its AssertionError."""
    said = (script.message or "").removeprefix("AssertionError").removeprefix(": ").split("\n")[0]
    if cell.outcome is Outcome.SLOW:
        return script.outcome is Outcome.WRONG and said.startswith("slow: ")
    if cell.outcome is not script.outcome or not cell.outcome.failed:
        return False
    if cell.outcome is Outcome.WRONG and cell.errors:
        return any(_is_that_fault(each, said) for each in cell.errors if each.fault)
    is_bare = cell.message == script.message == "AssertionError"
    return cell.signature == script.signature or is_bare or cell.outcome is Outcome.TIMEOUT


def _is_that_fault(error: OutputError, said: str) -> bool:
    if not said.startswith(f"{error.name} "):
        return False
    words = said.removeprefix(f"{error.name} ")
    is_nan = words.startswith("has NaN in the wrong places") and "NaN" in (error.fault or "")
    if is_nan or words.startswith(f"{error.fault}:"):
        return True
    if amounts := _AMOUNTS.search(words):
        mine = dataclasses.replace(
            error, overall=float(amounts[1]), worst=float(amounts[2]), fault="off by"
        )
        if shrinking.is_garbage(error):
            # Shrinking ends at the very edge of garbage, and stray memory differs by process.
            return shrinking.is_garbage(mine, shrinking.GARBAGE / _NEAR)
        is_drift = (error.fault or "").startswith("off by")
        return is_drift and mine.overall / _NEAR <= error.overall <= mine.overall * _NEAR
    return words.startswith(("has NaN", "has the wrong Inf")) and shrinking.is_garbage(error)
