"""What a run is held against: each cell's last result on the same environment and hardware."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from torchrepro.features.dashboard import archive, tracks
from torchrepro.features.dashboard.digests import Key
from torchrepro.model import comparison, text
from torchrepro.model.comparison import Kind
from torchrepro.model.errors import UserError
from torchrepro.model.nights import Status
from torchrepro.model.records import Cell, Run
from torchrepro.protocol import Outcome, Stack
from torchrepro.services.history import store


@dataclass(frozen=True)
class Baseline:
    cells: Mapping[Key, tuple[Cell, Stack]]
    last_gpu: str | None = None
    """Of the environment's last run on this kind of processor."""


@dataclass(frozen=True)
class Difference:
    new: list[Cell]
    still_failing: int
    fixed: int
    slower: int
    doubt: str | None


def read(results: Path, run: Run) -> Baseline:
    """Runs and jobs that were cut short, and failures that were flaky, are passed over.

    Neither was ever reported as a real failure, so neither may make tonight's look old.
    """
    found = archive.read([results])
    flaky = {(r.run, each.id) for r in found.reports for each in r.findings if each.flaky}
    unreported = {each.run for each in found.reports if each.status is not Status.DONE}
    header, wanted = run.header, {cell.id for cell in run.cells}
    earlier = [
        each
        for each in reversed(found.runs)
        if each.header.environment == header.environment and each.header.id != header.id
    ]
    cells: dict[Key, tuple[Cell, Stack]] = {}
    for each in earlier:
        if not each.finished or each.header.id in unreported:
            continue
        if tracks.identity(each.header) != tracks.identity(header):
            continue
        if keys := {
            k for k in wanted.intersection(each.layout.keys) if (each.header.id, k) not in flaky
        }:
            with contextlib.suppress(UserError):  # The dashboard names it.
                old = store.read_run(each.path)
                cells |= {c.id: (c, old.header.stack) for c in old.cells if c.id in keys}
                wanted -= keys
    stacks = (each.header.stack for each in earlier)
    return Baseline(cells, next((s.gpu for s in stacks if s.cpu == header.stack.cpu), None))


def difference(baseline: Baseline, run: Run) -> Difference:
    before = tuple(cell for cell, _ in baseline.cells.values())
    changes = comparison.compare(Run(run.header, before, run.header.started), run)
    changed = {
        (each.case, each.variant, each.mode)
        for each in changes.of(Kind.NEW_FAILURE) + changes.of(Kind.CHANGED)
    }
    failing = [cell for cell in run.cells if cell.is_new_failure]
    new = [cell for cell in failing if cell.id in changed]
    unsure = sum(cell.outcome is Outcome.INCONCLUSIVE for cell in run.cells)
    doubt = None
    if not any(cell.outcome.ran for cell in run.cells):
        doubt = "no cell ran"
    elif baseline.last_gpu and not run.header.stack.gpu:
        doubt = f"it found no GPU, and its last run had one: {baseline.last_gpu}"
    elif unsure:
        doubt = f"{text.counted(unsure, 'cell')} could not be set up"
    elif lost := len(changes.of(Kind.LOST)):
        doubt = f"{text.counted(lost, 'cell')} no longer ran, or went unchecked"
    fixed, slower = len(changes.of(Kind.FIXED)), len(changes.of(Kind.SLOWER))
    return Difference(new, len(failing) - len(new), fixed, slower, doubt)
