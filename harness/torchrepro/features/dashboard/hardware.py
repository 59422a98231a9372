"""What one row's runs say of another row: a GPU that went missing, and hardware that has gone."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from datetime import timedelta

from torchrepro.features.dashboard.histories import StackHistory
from torchrepro.features.dashboard.states import RETIRED_AFTER
from torchrepro.model.changes.nights import JobReport
from torchrepro.services.history.store import parse_time

_ONE_NIGHT = timedelta(hours=12)


def lost_gpu(history: StackHistory, rows: Iterable[StackHistory]) -> list[str]:
    """A run that finds no GPU lands in a row of its own. Neither row then vouches for anything."""
    for other in rows:
        if other.runs and _lost(history, other):
            return [f"its environment's newest run, on {other.id.hardware}, found no GPU"]
        if other.runs and _lost(other, history):
            return [f"it found no GPU, and its environment had one: {other.id.hardware}"]
    return []


def _lost(gpu_row: StackHistory, cpu_row: StackHistory) -> bool:
    before, after = gpu_row.runs[-1], cpu_row.runs[-1]
    old, new = before.header, after.header
    if not old.stack.gpu or new.stack.gpu or old.stack.processor != new.stack.processor:
        return False
    if old.environment != new.environment or not (
        old.environment or old.stack.torch == new.stack.torch
    ):
        return False
    one, other = gpu_row.reports.get(old.id), cpu_row.reports.get(new.id)
    # One night may have a job for each device, in different places.
    least = timedelta() if one and other and one.place == other.place else _ONE_NIGHT
    return least < after.when - before.when <= RETIRED_AFTER


def is_retired(
    history: StackHistory, job: JobReport | None, rows: Collection[StackHistory]
) -> bool:
    """Whether its environment has gone on elsewhere for a week. `job` is its unfinished one."""
    if not history.runs:
        return False
    last = max([history.runs[-1].when, *([parse_time(job.started)] if job else [])])
    return any(
        other.runs
        and other.id.name == history.id.name
        and other.runs[-1].when - last > RETIRED_AFTER
        for other in rows
    )
