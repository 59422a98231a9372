"""Shrinking one failing cell: the runs behind `model/shrinking.py`, and what they showed."""

from __future__ import annotations

import dataclasses
import json
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torchrepro.model.cells.records import Cell
from torchrepro.model.running import shrinking
from torchrepro.services.execution.first_failure import Progress
from torchrepro.services.execution.runner import Job, Runner
from torchrepro.shared import smallest
from torchrepro.shared.smallest import Arguments

DEFAULT_SECONDS = 600


@dataclass(frozen=True)
class Edge:
    argument: str
    was: int
    fails_from: int
    below: Cell | None
    """The cell at one less. None at 1, or if time ran out first."""


@dataclass(frozen=True)
class Shrunk:
    job: Job
    """With the arguments that changed."""
    cell: Cell
    edges: tuple[Edge, ...]
    runs: int
    is_complete: bool
    repeats: bool
    """Whether the smallest form failed again when it was run once more."""

    @property
    def arguments(self) -> dict[str, Any]:
        return {**self.job.variant.arguments, **self.job.arguments}


def shrink(runner: Runner, job: Job, failure: Cell, seconds: float, say: Progress) -> Shrunk:
    start = {**job.variant.arguments, **job.arguments}
    seen = {_key(start): failure}
    deadline = time.monotonic() + seconds
    skipped = []
    forks = _fails_in_forks(runner, job, failure)

    def fails(arguments: Arguments) -> bool:
        if _key(arguments) not in seen:
            if time.monotonic() > deadline:
                skipped.append(arguments)
                return False
            smaller = job_at(job, arguments)
            seen[_key(arguments)] = runner.run(_forked(smaller) if forks else smaller)
            if len(seen) % 25 == 0:
                say(f"{len(seen)} runs so far")
        return shrinking.same_failure(failure, seen[_key(arguments)])

    best = smallest.smallest(start, fails)
    edges = []
    for size in smallest.sizes(start):
        below = size.set(best, size.of(best) - 1)
        if size.of(best) > 1:
            fails(below)
        edges.append(Edge(size.name, size.of(start), size.of(best), seen.get(_key(below))))
    least = job_at(job, best)
    repeats = shrinking.same_failure(failure, runner.run(least))
    return Shrunk(least, seen[_key(best)], tuple(edges), len(seen) + 1, not skipped, repeats)


def job_at(job: Job, arguments: Arguments) -> Job:
    changed = {k: v for k, v in arguments.items() if v != job.variant.arguments[k]}
    return dataclasses.replace(job, arguments=changed)


def _fails_in_forks(runner: Runner, job: Job, failure: Cell) -> bool:
    """A new interpreter costs seconds. The last run is always made as the case asks."""
    if not job.variant.fresh or job.variant.env or not smallest.sizes(job.variant.arguments):
        return False
    return all(shrinking.same_failure(failure, runner.run(_forked(job))) for _ in range(3))


def _forked(job: Job) -> Job:
    return dataclasses.replace(job, variant=dataclasses.replace(job.variant, fresh=False))


def _key(arguments: Mapping[str, Any]) -> str:
    return json.dumps(arguments, sort_keys=True)
