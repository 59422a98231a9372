"""The size at which to export a shrunk failure.

What a stray read finds depends on where the allocator put each tensor, and a script allocates in
another order than a cell. So the edge that cells show may be too small for the script.
"""

from __future__ import annotations

from torchrepro.features.export import trial, writing
from torchrepro.features.shrink.search import ShrunkCase, job_at
from torchrepro.model.cells.records import Cell
from torchrepro.services.execution.first_failure import Progress
from torchrepro.services.execution.runner import Job, Runner
from torchrepro.shared.reduce import doublings
from torchrepro.shared.same_failure import may_read_stray_memory, same_failure

_TRIALS = 2  # Addresses differ between processes, so one failure may be luck.


def confirmed(
    runner: Runner, job: Job, failure: Cell, shrunk: ShrunkCase, say: Progress
) -> tuple[Job, Cell]:
    """The least size whose shortest script fails in new interpreters, or else the shrunk one."""
    smallest = shrunk.job, shrunk.cell
    start = {**job.variant.arguments, **job.arguments}
    if shrunk.arguments == start or not may_read_stray_memory(failure):
        return smallest
    if _reproduces(runner, *smallest) or not _reproduces(runner, job, failure):
        return smallest
    say("the smallest form does not fail as a script, so a larger one is taken for export")
    for arguments in doublings(shrunk.arguments, start):
        larger = job_at(job, arguments)
        cell = runner.run(larger)
        if same_failure(failure, cell) and _reproduces(runner, larger, cell):
            return larger, cell
    return job, failure


def _reproduces(runner: Runner, job: Job, cell: Cell) -> bool:
    script = writing.forms(runner, job, cell)[0]
    return all(trial.run(runner, job, cell, script).reproduced for _ in range(_TRIALS))
