"""What a run is held against: each cell's last result on the same environment and hardware."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from torchrepro.model import comparison, text, transitions
from torchrepro.model.cell_ids import CellId
from torchrepro.model.errors import UserError
from torchrepro.model.nights import Finding, Report, Status
from torchrepro.model.records import Run, by_id
from torchrepro.model.transitions import Behaviour, Transition
from torchrepro.protocol import Outcome, Stack
from torchrepro.services.history import archive, store


@dataclass(frozen=True)
class Baseline:
    behaviours: Mapping[CellId, Behaviour]
    stacks: Mapping[CellId, Stack]
    """The stack on which each cell behaved so."""
    last_run: Run | None
    last_gpu: str | None
    """The GPU of the environment's last run on this kind of processor."""


def read(results: Path, run: Run) -> Baseline:
    """Runs and jobs that were cut short, and failures that were flaky, are passed over.

    Neither was ever reported as a real failure, so neither may make tonight's look old.
    """
    found, header = archive.read([results]), run.header
    unreported = {each.run for each in found.reports if each.status is not Status.DONE}
    earlier = [
        each
        for each in found.runs
        if each.header.environment == header.environment and each.header.id != header.id
    ]
    whole = [
        each
        for each in earlier
        if each.finished
        and each.header.id not in unreported
        and each.header.stack_id == header.stack_id
    ]
    behaviours, stacks, last_run = {}, {}, None
    for each in whole:
        for cell, seen in zip(each.layout.ids, each.behaviours, strict=True):
            if not seen.flaky:
                behaviours[cell], stacks[cell] = seen, each.header.stack
    if whole:
        with contextlib.suppress(UserError):  # The dashboard names a damaged file.
            last_run = store.read_run(whole[-1].path)
    gpus = [each.header.stack.gpu for each in earlier if each.header.stack.cpu == header.stack.cpu]
    return Baseline(behaviours, stacks, last_run, gpus[-1] if gpus else None)


def transitions_of(baseline: Baseline, run: Run) -> dict[CellId, Transition]:
    return {
        cell: transitions.between(baseline.behaviours.get(cell), Behaviour.of(record))
        for cell, record in by_id(run.cells).items()
    }


def compared(report: Report, baseline: Baseline, run: Run) -> Report:
    """The report, with what has changed since the baseline."""
    found, cells = transitions_of(baseline, run), by_id(run.cells)
    worse = [cells[cell] for cell, each in found.items() if each in transitions.NEW_FAILURES]
    new = tuple(Finding.of(cell) for cell in worse if cell.is_new_failure)
    last = baseline.last_run
    return dataclasses.replace(
        report,
        findings=new,
        known=tuple(Finding.of(cell) for cell in worse if not cell.is_new_failure),
        still_failing=sum(cell.is_new_failure for cell in cells.values()) - len(new),
        fixed=list(found.values()).count(Transition.FIXED),
        slower=len(comparison.compare(last, run).of(comparison.Kind.SLOWER)) if last else 0,
        doubt=_doubt(baseline, run, list(found.values())),
    )


def _doubt(baseline: Baseline, run: Run, found: list[Transition]) -> str | None:
    if not any(cell.outcome.ran for cell in run.cells):
        return "no cell ran"
    if baseline.last_gpu and not run.header.stack.gpu:
        return f"it found no GPU, and its last run had one: {baseline.last_gpu}"
    if unsure := sum(cell.outcome is Outcome.INCONCLUSIVE for cell in run.cells):
        return f"{text.counted(unsure, 'cell')} could not be set up"
    if lost := sum(each in transitions.LOSSES for each in found):
        return f"{text.counted(lost, 'cell')} no longer ran, or went unchecked"
    return None
