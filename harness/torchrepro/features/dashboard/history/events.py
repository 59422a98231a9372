"""What changed from run to run on one stack."""

import bisect
import dataclasses
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

from torchrepro.features.dashboard.history.histories import CellHistory, StackHistory
from torchrepro.model import text
from torchrepro.model.cells.cell_ids import CellId
from torchrepro.model.changes import moves, steps, time_changes, transitions
from torchrepro.model.changes.steps import LevelShift
from torchrepro.model.changes.time_changes import Clock, Reading
from torchrepro.model.changes.transitions import Behaviour, Transition
from torchrepro.services.history import summaries
from torchrepro.services.history.summaries import RunSummary


class EventKind(Enum):
    BROKE = "broke"
    FOUND = "failed at first run"
    CHANGED = "fails differently"
    FLAKY = "flaky"
    LOST = "lost coverage"
    REJUDGED = "judged differently"
    SLOWER = "slower"
    SLOW_ONCE = "slow once"
    FIXED = "fixed"
    FASTER = "faster"

    @property
    def words(self) -> str:
        """As `compare` says it. The value is its name in the data files."""
        return _WORDS.get(self, self.value)


_WORDS = {
    EventKind.BROKE: moves.NEWLY_FAILING,
    EventKind.FOUND: moves.NEWLY_FAILING,
    EventKind.CHANGED: moves.FAILING_OTHERWISE,
    EventKind.LOST: moves.NO_LONGER_CHECKED,
}
KINDS = {
    Transition.BROKE: EventKind.BROKE,
    Transition.CHANGED: EventKind.CHANGED,
    Transition.FIRST_FAILURE: EventKind.FOUND,
    Transition.REJUDGED: EventKind.REJUDGED,
    Transition.FIXED: EventKind.FIXED,
    Transition.LOST: EventKind.LOST,
    Transition.UNCHECKED: EventKind.LOST,
}


@dataclass(frozen=True)
class Event:
    kind: EventKind
    cell: CellId
    at: int
    """The run that showed it."""
    detail: str
    since: RunSummary | None = None
    """The run that it is measured against."""
    known: bool = False
    undone: bool = False
    edited: bool = False
    """The case's source differs between the two runs."""


def detail(transition: Transition, old: Behaviour | None, new: Behaviour | None) -> str:
    if new is None:
        return "it was not run"
    if transition is Transition.UNCHECKED:
        return "its values are no longer checked"
    if old and transition is Transition.FIXED:
        return f"was {old.headline}"
    if old and transition is Transition.REJUDGED:
        remark = transitions.judges_remark(old.judge, new.judge)
        return f"{new.headline}, was {old.headline}: {remark}"
    if old and transition in (Transition.CHANGED, Transition.FIRST_FAILURE):
        return f"{new.headline}, was {old.headline}"
    return new.headline


def _of_outcomes(cell: CellId, history: StackHistory) -> list[Event]:
    """Each cell is held against its own last result, so a run that lacks it hides nothing."""
    series = history.cells[cell]
    found: list[Event] = []
    last: Behaviour | None = None
    since, at, lost = None, 0, False

    def event(kind: EventKind, run: int, words: str, known: bool = False) -> Event:
        if since is None:
            return Event(kind, cell, run, words, known=known)
        edited = is_edited(series.source_hash(since), series.source_hash(run))
        return Event(kind, cell, run, words, history.runs[since], known, edited=edited)

    for seen, stretch in itertools.groupby(series.behaviours):
        start, at = at, at + len(list(stretch))
        transition = transitions.between(last, seen)
        if seen is None:
            night = _first_night_without(series, range(start, at), history.nights)
            if night and not lost and transition is Transition.LOST:
                found.append(event(EventKind.LOST, night, "the nightly did not run it"))
                lost = True
            continue
        if transition in transitions.LOSSES:
            if not lost:
                found.append(event(EventKind.LOST, start, detail(transition, last, seen)))
            lost = True
            continue
        if lost:
            found, lost = _undo(found, EventKind.LOST), False
        if seen.flaky:
            found.append(event(EventKind.FLAKY, start, seen.headline))
            continue
        if transition is Transition.FIXED:
            found = _undo(found, EventKind.BROKE, EventKind.CHANGED, EventKind.FOUND)
        elif transition is Transition.BROKE:
            found = _undo(found, EventKind.FIXED)
        if kind := KINDS.get(transition):
            found.append(event(kind, start, detail(transition, last, seen), seen.is_known))
        last, since = seen, at - 1
    return found


def is_edited(old_hash: str | None, new_hash: str | None) -> bool:
    return bool(old_hash and new_hash and old_hash != new_hash)


def _first_night_without(series: CellHistory, gap: range, nights: Sequence[int]) -> int | None:
    """A run made by hand may leave a cell out, but a night owes every cell of the night before."""
    place = bisect.bisect_left(nights, gap.start)
    if 0 < place < len(nights) and nights[place] in gap and series.behaviours[nights[place - 1]]:
        return nights[place]
    return None


def _undo(found: list[Event], *kinds: EventKind) -> list[Event]:
    return [
        dataclasses.replace(each, undone=True) if each.kind in kinds and not each.undone else each
        for each in found
    ]


def steps_of(history: StackHistory, clock: Clock = Clock.WALL) -> dict[CellId, list[LevelShift]]:
    """Timings are compared only while the case, its threads and its processor stay the same."""
    processors = [run.header.stack.processor for run in history.runs]
    mixed = len(set(processors)) > 1
    found = {}
    for cell, series in history.cells.items():
        bases: Sequence[object] = series.bases
        if mixed and cell.device == "cpu":
            bases = list(zip(bases, processors, strict=True))
        groups = _comparable(_times(series, clock), bases)
        each = [step for runs in groups for step in _steps(series, clock, runs)]
        found[cell] = sorted(each, key=lambda step: step.at)
    return found


def _times(series: CellHistory, clock: Clock) -> Sequence[float]:
    return series.median if clock is Clock.WALL else series.kernels


class _TimeEvents:
    """Steps as events. One that both clocks show in the same run is one event."""

    def __init__(self, history: StackHistory, wall: Mapping[CellId, Sequence[LevelShift]]) -> None:
        self._history = history
        self._steps = {Clock.WALL: wall, Clock.KERNELS: steps_of(history, Clock.KERNELS)}
        self._timings = functools.cache(lambda at: summaries.timings(history.runs[at].path))

    def of(self, cell: CellId) -> Iterator[Event]:
        by_run: dict[int, dict[Clock, tuple[LevelShift, LevelShift | None]]] = defaultdict(dict)
        for clock, found in self._steps.items():
            for step, following in itertools.zip_longest(found[cell], found[cell][1:]):
                by_run[step.at][clock] = step, following
        for at in sorted(by_run):
            yield from self._at(cell, at, by_run[at])

    def _at(
        self, cell: CellId, at: int, moved: Mapping[Clock, tuple[LevelShift, LevelShift | None]]
    ) -> Iterator[Event]:
        series = self._history.cells[cell]
        readings = [Reading(c, step.before, step.after, True) for c, (step, _) in moved.items()]
        first = time_changes.leading(readings)
        assert first is not None
        times, following = _times(series, first.clock), moved[first.clock][1]
        since = next(run for run in reversed(range(at)) if times[run] > 0)
        for clock in Clock:
            old, new = _times(series, clock)[since], _times(series, clock)[at]
            readings += (
                [Reading(clock, old, new, False)] if clock not in moved and old * new > 0 else []
            )
        kernel = None
        if Clock.KERNELS in moved:
            kernel = time_changes.moved_kernel(
                *(self._timings(run).get(cell) for run in (since, at))
            )
        slower, why = first.ratio > 1, time_changes.explanation(readings, kernel)
        words = (
            f"{max(first.ratio, 1 / first.ratio):.2f}x {'slower' if slower else 'faster'}: "
            f"{text.seconds(first.old)} to {text.seconds(first.new)}"
        ) + (f" ({why})" if why else "")
        alone = sum(map(math.isfinite, times[at:])) == 1
        if alone and any(since in span and at in span for span in self._history.version_spans):
            # With no new version to explain it, one slow run is as likely a busy machine.
            if slower:
                yield Event(EventKind.SLOW_ONCE, cell, at, words, self._history.runs[since])
            return
        undone = following is not None and following.settled and (following.ratio > 1) != slower
        kind = EventKind.SLOWER if slower else EventKind.FASTER
        yield Event(kind, cell, at, words, self._history.runs[since], undone=undone)


def of_stack(
    history: StackHistory, found: Mapping[CellId, Sequence[LevelShift]], with_past: StackHistory
) -> list[Event]:
    """`found` has the steps in wall time. `with_past` may start with the runs of the row before."""
    in_time = _TimeEvents(with_past, found if with_past is history else steps_of(with_past))
    past = len(with_past.runs) - len(history.runs)
    return [
        dataclasses.replace(event, at=event.at - past) if past else event
        for cell in history.cells
        for event in (*_of_outcomes(cell, with_past), *in_time.of(cell))
        if event.at >= past
    ]


def _comparable(times: Sequence[float], bases: Sequence[object]) -> list[list[int]]:
    timed = list(itertools.compress(itertools.count(), map(math.isfinite, times)))
    groups: dict[object, list[int]] = defaultdict(list)
    for basis, runs in itertools.groupby(timed, bases.__getitem__):
        groups[basis] += runs
    return list(groups.values())


def _steps(series: CellHistory, clock: Clock, runs: list[int]) -> list[LevelShift]:
    newest = runs[-steps.SETTLED :] if clock is Clock.WALL else []
    spread = max((math.log(series.high[at] / series.low[at]) for at in newest), default=0)
    found = steps.find(list(map(_times(series, clock).__getitem__, runs)), spread)
    return [
        dataclasses.replace(step, at=runs[step.at])
        for step in found
        if clock.resolves(step.before, step.after)
    ]
