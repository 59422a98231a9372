"""What a run is held against: each cell's last result on the same environment and hardware."""

import contextlib
import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from torchrepro.model import text
from torchrepro.model.cells.cell_ids import CellId
from torchrepro.model.cells.records import Cell, Run, by_id
from torchrepro.model.changes import transitions
from torchrepro.model.changes.nights import ChangedCell, JobReport, JobStatus
from torchrepro.model.changes.transitions import Behaviour, Transition
from torchrepro.model.errors import UserError
from torchrepro.model.summaries import comparison
from torchrepro.services.history import archive, store
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.messages.stacks import Stack


@dataclass(frozen=True)
class Baseline:
    behaviours: Mapping[CellId, Behaviour]
    stacks: Mapping[CellId, Stack]
    """The stack on which each cell behaved so."""
    suite: Collection[CellId]
    """The last night's cells, all of which are due again."""
    last_run: Run | None
    last_gpu: str | None
    """The GPU of the environment's last run on this kind of processor."""


def read(results: Path, run: Run) -> Baseline:
    """Only a failure that a finished night reported as real may make tonight's look old.

    So stopped jobs and flaky failures are passed over. A run made by hand gives only its passes,
    and only for cells that no night has run.
    """
    found, header = archive.read([results]), run.header
    jobs = {each.run: each.status for each in found.reports}
    earlier = [
        each
        for each in sorted(found.runs, key=lambda each: each.header.id in jobs)  # Nights come last.
        if each.header.environment == header.environment and each.header.id != header.id
    ]
    whole = [
        each
        for each in earlier
        if each.finished
        and jobs.get(each.header.id, JobStatus.DONE) is JobStatus.DONE
        and each.header.stack_id == header.stack_id
    ]
    behaviours, stacks, last_run = {}, {}, None
    suite: Collection[CellId] = ()
    for each in whole:
        if is_night := each.header.id in jobs:
            suite = each.layout.ids
        for cell, seen in zip(each.layout.ids, each.behaviours, strict=True):
            if (is_night and not seen.flaky) or seen.outcome is Outcome.PASS:
                behaviours[cell], stacks[cell] = seen, each.header.stack
    if whole:
        with contextlib.suppress(UserError):  # The dashboard names a damaged file.
            last_run = store.read_run(whole[-1].path)
    gpus = [each.header.stack.gpu for each in earlier if each.header.stack.cpu == header.stack.cpu]
    return Baseline(behaviours, stacks, suite, last_run, gpus[-1] if gpus else None)


def compared(report: JobReport, baseline: Baseline, run: Run) -> JobReport:
    """The report, with what has changed since the baseline."""
    cells, judge, last = by_id(run.cells), run.header.judge, baseline.last_run
    tonight = {name: Behaviour.of(cell, judge) for name, cell in cells.items()}
    found = {
        name: transitions.between(baseline.behaviours.get(name), tonight.get(name))
        for name in [*tonight, *baseline.suite]
    }

    def those(*wanted: Transition) -> list[Cell]:
        return [cell for name, cell in cells.items() if found[name] in wanted]

    worse = those(*transitions.NEW_FAILURES)
    old_judge = last.header.judge if last else judge
    return dataclasses.replace(
        report,
        findings=tuple(ChangedCell.of(cell) for cell in worse if cell.is_new_failure),
        known=tuple(ChangedCell.of(cell) for cell in worse if not cell.is_new_failure),
        rejudged=tuple(map(ChangedCell.of, those(Transition.REJUDGED))),
        still_failing=sum(cell.is_new_failure for cell in those(Transition.STILL_FAILS)),
        fixed=len(those(Transition.FIXED)),
        slower=comparison.compare(last, run).move.slower if last else 0,
        doubt=_doubt(baseline, run, list(found.values())),
        remark=transitions.judges_remark(old_judge, judge) if old_judge != judge else None,
    )


def _doubt(baseline: Baseline, run: Run, found: list[Transition]) -> str | None:
    if not any(cell.outcome.ran for cell in run.cells):
        return "no cell ran"
    if baseline.last_gpu and not run.header.stack.gpu:
        return f"it found no GPU, and its last run had one: {baseline.last_gpu}"
    if unsure := sum(cell.outcome is Outcome.INCONCLUSIVE for cell in run.cells):
        return f"{text.counted(unsure, 'cell')} could not be set up"
    if unsteady := sum(cell.is_in_doubt for cell in run.cells):
        return f"{text.counted(unsteady, 'cell')} failed only in a shared process"
    if lost := sum(each in transitions.LOSSES for each in found):
        return f"{text.counted(lost, 'cell')} no longer ran, or went unchecked"
    if rejudged := found.count(Transition.REJUDGED):
        return f"{text.counted(rejudged, 'cell')} got another verdict from another judge"
    return None
