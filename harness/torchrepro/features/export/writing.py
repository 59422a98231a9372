"""Choosing the shortest script that reproduces a cell, and writing it with its report."""

import contextlib
import shlex
import shutil
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torchrepro.features.export import full, short, trial
from torchrepro.features.export.plain_torch import NeedsFullForm
from torchrepro.features.export.sources import Preamble
from torchrepro.features.export.trial import ScriptTrial
from torchrepro.model import markdown, text
from torchrepro.model.cells import modes
from torchrepro.model.cells.records import Cell
from torchrepro.model.errors import UserError
from torchrepro.services import files
from torchrepro.services.execution import machine
from torchrepro.services.execution.runner import Job, Runner
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.messages.stacks import Stack

MARK = "# Exported by torchrepro"
_REPORT_MARK = "<!-- Exported by torchrepro -->"
_MOST_LINES = 150


@dataclass(frozen=True)
class Exported:
    lines: int
    trial: ScriptTrial | None
    """None if the cell cannot run here."""
    tensors: tuple[Path, ...]


def claim(out: Path) -> None:
    if out.suffix != ".py":
        raise UserError(f"{out}: the output is a Python script, such as repro.py")
    files.claim(out, MARK, "export")
    files.claim(out.with_suffix(".md"), _REPORT_MARK, "export")


def export(runner: Runner, job: Job, cell: Cell, out: Path, *, is_full: bool = False) -> Exported:
    for script in map(machine.redactor().source, forms(runner, job, cell, is_full=is_full)):
        tried = trial.run(runner, job, cell, script) if cell.outcome.ran else None
        if tried is None or tried.reproduced or tried.ending == (cell.message or "no failure"):
            break
    siblings = [each for each in modes.select([job.mode.device]) if each != job.mode]
    others = [runner.run(Job(job.case, job.variant, m, job.arguments)) for m in siblings]
    files.replace_text(out, script)
    page = _bug_report(job, cell, others, runner.stack, script, out.name, tried)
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


def _bug_report(
    job: Job,
    cell: Cell,
    others: Sequence[Cell],
    stack: Stack,
    script: str,
    name: str,
    trial: ScriptTrial | None,
) -> str:
    code = markdown.code
    title = cell.signature or f"no failure seen ({cell.outcome.value})"
    parts = [_REPORT_MARK, f"# {code(job.case.name)}: {code(title)}"]
    if job.case.trigger:
        parts.append(markdown.block(job.case.trigger))
    if cell.message:
        parts += ["## What happens", markdown.block(cell.message)]
    parts += ["## To reproduce", f"Run {code(shlex.join(['python', name]))}. {_verdict(trial)}"]
    if trial and not trial.reproduced:
        parts.append(markdown.block(trial.ending))
    if script.count("\n") <= _MOST_LINES:
        parts.append(markdown.block(script).replace("\n", "python\n", 1))
    else:
        parts.append("The script is too long to show here; attach it.")
    rows = [
        [each.mode, each.outcome.value, ", ".join(each.backend), each.signature or ""]
        for each in (cell, *others)
    ]
    parts += ["## By mode", markdown.table(["mode", "outcome", "backend", "signature"], rows)]
    facts = {
        "stack": stack.lines()[0],
        "machine": stack.lines()[1],
        "platform": stack.platform,
        "kernels": ", ".join(cell.kernels),
        "graph breaks": "; ".join(cell.graph_breaks),
        "earlier report": cell.source,
        "known way round": job.case.workaround,
    }
    listed = "\n".join(f"- {what}: {code(value)}" for what, value in facts.items() if value)
    return "\n\n".join([*parts, "## Versions", listed]) + "\n"


def _verdict(trial: ScriptTrial | None) -> str:
    if trial is None:
        return "It has not been run."
    if trial.reproduced:
        return "In a new interpreter on the stack below, it failed in this way."
    return "**It did not reproduce the failure** on the stack below. It ended with:"
