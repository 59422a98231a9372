"""Runs lined up by stack, and turned into one history for each cell."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torchrepro.model.cells.cell_ids import CellId
from torchrepro.model.cells.records import Header, StackId
from torchrepro.model.changes.nights import JobReport
from torchrepro.model.changes.transitions import Behaviour
from torchrepro.services.history.archive import Archive
from torchrepro.services.history.summaries import Basis, RunSummary
from torchrepro.shared.messages.stacks import PACKAGES

_CLOCKS = 5
_BLANKS = (None, None, *[math.nan] * _CLOCKS)


@dataclass(frozen=True)
class CellHistory:
    """One cell over a stack's runs. Where a run lacks it there is None, or NaN."""

    behaviours: Sequence[Behaviour | None]
    bases: Sequence[Basis | None]
    low: array[float]
    median: array[float]
    high: array[float]
    kernels: array[float]
    disturbed: array[float]
    """The medians of timings that had to wait for cores. They are shown, and never compared."""

    def latest(self, runs: range) -> int | None:
        """The newest of these runs that holds the cell."""
        return next((at for at in reversed(runs) if self.behaviours[at] is not None), None)

    def source_hash(self, at: int) -> str | None:
        basis = self.bases[at]
        return basis[0] if basis else None


@dataclass(frozen=True)
class StackHistory:
    id: StackId
    runs: Sequence[RunSummary] = ()
    cells: Mapping[CellId, CellHistory] = dataclasses.field(default_factory=dict)
    reports: Mapping[str, JobReport] = dataclasses.field(default_factory=dict)
    """The nightly's reports, by the id of their run."""
    version_spans: Sequence[range] = ()
    """The stretches of runs over which the software stayed the same."""

    @functools.cached_property
    def nights(self) -> list[int]:
        """The runs that a nightly made and finished."""
        return [
            at for at, run in enumerate(self.runs) if run.finished and run.header.id in self.reports
        ]

    @property
    def new_fuzz_findings(self) -> int:
        """Of its last night."""
        fuzz = self.reports[self.runs[self.nights[-1]].header.id].fuzz if self.nights else None
        return len(fuzz.new) if fuzz else 0


def software(header: Header) -> dict[str, str | None]:
    stack = header.stack
    return {
        "torch": stack.torch,
        "cuDNN": stack.cudnn,
        "CUDA": stack.cuda,
        "driver": stack.driver,
        "oneDNN": stack.onednn,
        "torchvision": stack.torchvision,
        **{name: stack.packages.get(name) for name in PACKAGES},
        "Python": stack.python,
        "judge": str(header.judge),
    }


def differences(old: Header, new: Header) -> str:
    """All that differs between two runs and could change a result, other than a case itself."""
    before, after = (
        software(each) | {"CPU": each.stack.processor, "seed": str(each.seed)}
        for each in (old, new)
    )
    return ", ".join(
        f"{name} {before[name] or 'absent'} \u2192 {after[name] or 'absent'}"
        for name in after
        if before[name] != after[name]
    )


def by_stack(archive: Archive) -> dict[StackId, StackHistory]:
    grouped = defaultdict(list)
    for run in archive.runs:
        grouped[run.header.stack_id].append(run)
    by_run = {report.run: report for report in archive.reports if report.run}
    return {stack: _history(stack, runs, by_run) for stack, runs in grouped.items()}


def with_row_before(history: StackHistory, rows: Iterable[StackHistory]) -> StackHistory:
    """Without `--env`, an upgrade starts a new row. Its past is the row that last ran before it."""
    if not history.runs or history.runs[0].header.environment:
        return history
    pasts = [
        [run for run in row.runs if run.when < history.runs[0].when and not run.header.environment]
        for row in rows
        if row.id.hardware == history.id.hardware
    ]
    past = max(filter(None, pasts), key=lambda runs: runs[-1].when, default=None)
    return _history(history.id, [*past, *history.runs], history.reports) if past else history


def _history(
    stack: StackId, runs: list[RunSummary], by_run: Mapping[str, JobReport]
) -> StackHistory:
    reports = {run.header.id: by_run[run.header.id] for run in runs if run.header.id in by_run}
    spans, start = [], 0
    for _, members in itertools.groupby(software(run.header) for run in runs):
        spans.append(range(start, start := start + len(list(members))))
    return StackHistory(stack, runs, _transpose(runs), reports, spans)


def _transpose(runs: list[RunSummary]) -> dict[CellId, CellHistory]:
    """Each run is padded to hold every cell, so that a cell's history is one slice of them all."""
    layouts = {run.layout for run in runs}
    ids = sorted({cell for layout in layouts for cell in layout.ids})
    places = {}
    for layout in layouts:
        index = {cell: place for place, cell in enumerate(layout.ids)}
        places[layout] = [index.get(cell, -1) for cell in ids]
    fields: list[Any] = [[], [], *(array("f") for _ in range(_CLOCKS))]
    for run in runs:
        parts = (run.behaviours, run.layout.bases, *run.times)
        for field, values, blank in zip(fields, parts, _BLANKS, strict=True):
            is_whole = len(values) == len(ids)
            field.extend(
                values if is_whole else map([*values, blank].__getitem__, places[run.layout])
            )
    return {
        cell: CellHistory(*(field[place :: len(ids)] for field in fields))
        for place, cell in enumerate(ids)
    }
