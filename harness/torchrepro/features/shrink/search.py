"""Shrinking one failing cell, and the edge of each of its sizes."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from torchrepro.features.export import trial, writing
from torchrepro.model.cells.records import Cell
from torchrepro.model.text import Progress
from torchrepro.services.execution.runner import Job, Runner
from torchrepro.shared import reduce
from torchrepro.shared.reduce import Arguments, Reducer, doublings
from torchrepro.shared.same_failure import Sameness, may_read_stray_memory, same_failure

DEFAULT_SECONDS = 600
_TRIALS = 2  # Addresses differ between processes, so one failure may be luck.


@dataclass(frozen=True)
class SizeEdge:
    argument: str
    was: int
    fails_from: int
    below: Cell | None
    """The cell at one less. None at 1, or if time ran out first."""


@dataclass(frozen=True)
class ShrunkCase:
    job: Job
    """With the arguments that changed."""
    cell: Cell
    edges: tuple[SizeEdge, ...]
    runs: int
    is_complete: bool
    repeats: bool
    """Whether the smallest form failed again when it was run once more."""


def shrink(runner: Runner, job: Job, failure: Cell, seconds: float, say: Progress) -> ShrunkCase:
    start = arguments_of(job)
    forks = _fails_in_forks(runner, job, failure)

    def run(arguments: Arguments) -> Cell:
        if reducer.runs % 25 == 0:
            say(f"{reducer.runs} runs so far")
        smaller = job_at(job, arguments)
        return runner.run(_forked(smaller) if forks else smaller)

    reducer: Reducer[Arguments, Cell] = Reducer(start, failure, run, Sameness.SAME, seconds)
    reducer.keep(reduce.smallest(start, reducer.fails))
    edges = []
    for size in reduce.sizes(start):
        edge = size.of(reducer.best)
        below = reducer.result_of(size.set(reducer.best, edge - 1)) if edge > 1 else None
        edges.append(SizeEdge(size.name, size.of(start), edge, below))
    least = job_at(job, reducer.best)
    repeats = same_failure(failure, runner.run(least))
    runs = reducer.runs + 1
    return ShrunkCase(least, reducer.result, tuple(edges), runs, reducer.is_complete, repeats)


def arguments_of(job: Job) -> dict[str, Any]:
    return {**job.variant.arguments, **job.arguments}


def job_at(job: Job, arguments: Arguments) -> Job:
    changed = {k: v for k, v in arguments.items() if v != job.variant.arguments[k]}
    return dataclasses.replace(job, arguments=changed)


def _fails_in_forks(runner: Runner, job: Job, failure: Cell) -> bool:
    """A new interpreter costs seconds. The last run is always made as the case asks."""
    if not job.variant.fresh or job.variant.env or not reduce.sizes(job.variant.arguments):
        return False
    return all(same_failure(failure, runner.run(_forked(job))) for _ in range(3))


def _forked(job: Job) -> Job:
    return dataclasses.replace(job, variant=dataclasses.replace(job.variant, fresh=False))


def size_for_export(
    runner: Runner, job: Job, failure: Cell, shrunk: ShrunkCase, say: Progress
) -> tuple[Job, Cell]:
    """The least size whose shortest script fails in new interpreters, or else the shrunk one.

    What a stray read finds depends on where the allocator put each tensor, and a script allocates
    in another order than a cell. So the edge that cells show may be too small for the script.
    """
    smallest = shrunk.job, shrunk.cell
    start, least = arguments_of(job), arguments_of(shrunk.job)
    if least == start or not may_read_stray_memory(failure):
        return smallest
    if _reproduces(runner, *smallest) or not _reproduces(runner, job, failure):
        return smallest
    say("the smallest form does not fail as a script, so a larger one is taken for export")
    for arguments in doublings(least, start):
        larger = job_at(job, arguments)
        cell = runner.run(larger)
        if same_failure(failure, cell) and _reproduces(runner, larger, cell):
            return larger, cell
    return job, failure


def _reproduces(runner: Runner, job: Job, cell: Cell) -> bool:
    script = writing.forms(runner, job, cell)[0]
    return all(trial.run(runner, job, cell, script).reproduced for _ in range(_TRIALS))
