"""Choosing the shortest script that reproduces a cell, and writing it with its report."""

from __future__ import annotations

import contextlib
import shutil
import textwrap
from dataclasses import dataclass
from pathlib import Path

from torchrepro.features.export import full, report, short, trial
from torchrepro.features.export.plain_torch import NeedsFullForm
from torchrepro.features.export.preamble import Preamble
from torchrepro.features.export.trial import Trial
from torchrepro.model import text
from torchrepro.model.cells import modes
from torchrepro.model.cells.records import Cell
from torchrepro.model.errors import UserError
from torchrepro.services import files
from torchrepro.services.execution import machine
from torchrepro.services.execution.runner import Job, Runner
from torchrepro.shared.messages.outcomes import Outcome

MARK = "# Exported by torchrepro"


@dataclass(frozen=True)
class Exported:
    lines: int
    trial: Trial | None
    """None if the cell cannot run here."""
    tensors: tuple[Path, ...]


def claim(out: Path) -> None:
    if out.suffix != ".py":
        raise UserError(f"{out}: the output is a Python script, such as repro.py")
    files.claim(out, MARK, "export")
    files.claim(out.with_suffix(".md"), report.MARK, "export")


def export(runner: Runner, job: Job, cell: Cell, out: Path, *, is_full: bool = False) -> Exported:
    for script in map(machine.redactor().source, forms(runner, job, cell, is_full=is_full)):
        tried = trial.run(runner, job, cell, script) if cell.outcome.ran else None
        if tried is None or tried.reproduced or tried.ending == (cell.message or "no failure"):
            break
    siblings = [each for each in modes.select([job.mode.device]) if each != job.mode]
    others = [runner.run(Job(job.case, job.variant, m, job.arguments)) for m in siblings]
    files.replace_text(out, script)
    page = report.render(job, cell, others, runner.stack, script, out.name, tried)
    files.replace_text(out.with_suffix(".md"), machine.redactor().source(page))
    beside = trial.saved_tensors(job, script)
    for each in beside:
        with contextlib.suppress(shutil.SameFileError):
            shutil.copy(each, out.parent)
    return Exported(script.count("\n"), tried, tuple(out.parent / each.name for each in beside))


def forms(runner: Runner, job: Job, cell: Cell, *, is_full: bool = False) -> list[str]:
    """The scripts to try, shortest first."""
    seen = (
        f"{textwrap.shorten(cell.signature or '', 90)} on torch {runner.stack.torch}"
        if cell.outcome.failed
        else job.mode.name
    )
    header = text.printable(f"{MARK}. {job.case.name}: {seen}").replace("\n", " ")
    timeout = trial.time_limit(runner, job) if cell.outcome is Outcome.TIMEOUT else None
    preamble = Preamble(job, header, runner.flag_code(job), timeout)
    found = [full.script(job, preamble, runner.settings.seed)]
    if not (is_full or job.case.is_script):
        with contextlib.suppress(NeedsFullForm):
            found.insert(0, short.script(runner, job, cell, preamble))
    return found
