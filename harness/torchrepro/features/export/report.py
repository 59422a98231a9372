"""The Markdown bug report that goes with an exported script."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from torchrepro.features.export.trial import Trial
from torchrepro.model import markdown
from torchrepro.model.cells.records import Cell
from torchrepro.services.execution.runner import Job
from torchrepro.shared.messages.stacks import Stack

MARK = "<!-- Exported by torchrepro -->"
_MOST_LINES = 150


def render(
    job: Job,
    cell: Cell,
    others: Sequence[Cell],
    stack: Stack,
    script: str,
    name: str,
    trial: Trial | None,
) -> str:
    code = markdown.code
    title = cell.signature or f"no failure seen ({cell.outcome.value})"
    parts = [MARK, f"# {code(job.case.name)}: {code(title)}"]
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


def _verdict(trial: Trial | None) -> str:
    if trial is None:
        return "It has not been run."
    if trial.reproduced:
        return "In a new interpreter on the stack below, it failed in this way."
    return "**It did not reproduce the failure** on the stack below. It ended with:"
