"""How a cell stands today, what a stack's cells add up to, and whether its hardware has gone."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from enum import Enum

from torchrepro.features.dashboard.history.histories import CellHistory, StackHistory
from torchrepro.model import text
from torchrepro.model.cells.cell_ids import CellId
from torchrepro.model.cells.records import Absence, Expected
from torchrepro.model.changes import transitions
from torchrepro.model.changes.nights import JobReport
from torchrepro.model.changes.transitions import Behaviour, Transition
from torchrepro.services.history.store import parse_time
from torchrepro.shared.messages.outcomes import Outcome

_FLAKY_FOR_RUNS = 7
RETIRED_AFTER = timedelta(days=7)
LEAST_TRIED = 2 / 3  # Another stack may have run the heavy cells, which are on request.
_LEAST_CHECKED = 0.5
_ONE_NIGHT = timedelta(hours=12)


class CellState(Enum):
    """Worst first. Each has a sign of its own, so that none rests on colour."""

    NEW = ("new", "\u2715", "a failure that no expectation or advisory covers")
    FLAKY = ("flaky", "~", "both fails and passes on this stack")
    INCONCLUSIVE = ("inconclusive", "!", "could not be set up, so nothing is known")
    KNOWN = ("known", "K", "fails as an expectation or advisory says")
    FIXED = ("fixed", "\u2191", "passes, but failed last time or is expected to fail")
    UNCHECKED = ("unchecked", "?", "ran, but its values were not checked")
    PASS = ("pass", "\u2713", "right against the reference")
    SKIPPED = ("skipped", "\u2013", "cannot run on this stack")
    NOT_RUN = ("not run", "\u00b7", "no result on these versions")
    OTHER_DEVICE = ("other device", "", "no part of this stack's suite")

    def __init__(self, word: str, sign: str, meaning: str) -> None:
        self.word, self.sign, self.meaning = word, sign, meaning
        self.css = word.replace(" ", "-")

    @property
    def rank(self) -> int:
        return list(CellState).index(self)


COUNTED = tuple(state for state in CellState if state is not CellState.OTHER_DEVICE)


class StackVerdict(Enum):
    """How a stack stands against what is known of it, worst first. Only a move can be safe."""

    FAILING = ("Failing", CellState.NEW)
    UNBUILT = ("Did not build", CellState.INCONCLUSIVE)
    INCOMPLETE = ("Incomplete", CellState.UNCHECKED)
    FLAKY = ("Flaky", CellState.FLAKY)
    AS_EXPECTED = ("As expected", CellState.PASS)
    RETIRED = ("Retired", CellState.SKIPPED)

    def __init__(self, word: str, looks: CellState) -> None:
        self.word, self.looks = word, looks


@dataclass(frozen=True)
class CellStatus:
    state: CellState
    at: int | None = None
    """The run that it rests on."""
    behaviour: Behaviour | None = None
    left_failing: bool = False
    """It has not run on today's versions, and was a new failure when it last ran."""

    @property
    def ran(self) -> bool:
        return self.behaviour is not None and self.behaviour.outcome.ran

    @property
    def is_due(self) -> bool:
        """A cell whose case runs only on another device is no part of this stack's suite."""
        return self.state is not CellState.OTHER_DEVICE


def state_of(seen: Behaviour | None) -> CellState:
    """The state that one result gives, without the cell's history."""
    if seen is None:
        return CellState.NOT_RUN
    if seen.absence is Absence.OTHER_DEVICE:
        return CellState.OTHER_DEVICE
    if not seen.outcome.ran:
        return CellState.SKIPPED if seen.outcome is Outcome.SKIP else CellState.INCONCLUSIVE
    if seen.outcome.failed:
        if seen.flaky:
            return CellState.FLAKY
        return CellState.KNOWN if seen.is_known else CellState.NEW
    if not seen.checked:
        return CellState.UNCHECKED
    return CellState.FIXED if seen.expected is Expected.FIXED else CellState.PASS


def cell_statuses(history: StackHistory) -> dict[CellId, CellStatus]:
    """Each cell's newest result on today's versions. One that the nightly dropped fades out."""
    nights = [history.runs[at].when for at in history.nights]
    found = {}
    for cell, series in history.cells.items():
        at = series.latest(range(len(history.runs)))
        if at is None or (nights and nights[-1] - history.runs[at].when > RETIRED_AFTER):
            continue
        span = history.version_spans[-1]
        if at in span:
            found[cell] = _status(series, at, span)
        elif (last := state_of(series.behaviours[at])) is not CellState.OTHER_DEVICE:
            found[cell] = CellStatus(CellState.NOT_RUN, left_failing=last is CellState.NEW)
    return found


def _status(series: CellHistory, at: int, span: range) -> CellStatus:
    seen = series.behaviours[at]
    state = state_of(seen)
    if state in (CellState.PASS, CellState.FIXED):
        recent = [
            each
            for run in range(max(span.start, at - _FLAKY_FOR_RUNS), at + 1)
            if (each := series.behaviours[run])
            and each.outcome.ran
            and series.bases[run] == series.bases[at]
        ]
        turns = len(list(itertools.groupby(each.outcome.failed for each in recent))) - 1
        earlier = (each for each in reversed(series.behaviours[:at]) if each and each.outcome.ran)
        if turns >= 2 or any(each.flaky for each in recent):
            state = CellState.FLAKY
        elif transitions.between(next(earlier, None), seen) is Transition.FIXED:
            state = CellState.FIXED
    return CellStatus(state, at, seen)


def gaps(
    cells: Mapping[CellId, CellStatus], due: Collection[CellId], cases: Collection[str]
) -> list[str]:
    """Why too little ran to vouch for a stack. `due` and `cases` are what it is measured by."""
    counts = Counter(cells[cell].state if cell in cells else CellState.NOT_RUN for cell in due)
    tried = {cell.case for cell, each in cells.items() if each.state is not CellState.NOT_RUN}
    unjudged = (CellState.NOT_RUN, CellState.SKIPPED, CellState.UNCHECKED, CellState.INCONCLUSIVE)
    checked = len(due) - sum(counts[state] for state in unjudged)
    seen = (cells[cell].behaviour for cell in due if cell in cells)
    possible = len(due) - sum(each.absence is Absence.OLD_TORCH for each in seen if each)
    found = []
    if len(tried & set(cases)) < LEAST_TRIED * len(cases):
        found.append(f"only {len(tried & set(cases))} of {len(cases)} cases were tried")
    elif not due:
        found.append("no cell ran on its device")
    elif counts[CellState.NOT_RUN] > (1 - LEAST_TRIED) * len(due):
        found.append(f"{counts[CellState.NOT_RUN]:,} of {len(due):,} cells were not run")
    elif not checked or checked < _LEAST_CHECKED * possible:
        found.append(f"only {checked:,} of {possible or len(due):,} cells ran and were checked")
    if left := sum(each.left_failing for each in cells.values()):
        found.append(
            f"{text.counted(left, 'cell')} failed on earlier versions and did not run since"
        )
    if unsure := sum(each.state is CellState.INCONCLUSIVE for each in cells.values()):
        found.append(f"{text.counted(unsure, 'cell')} could not be set up")
    return found


def verdict(
    cells: Mapping[CellId, CellStatus], doubts: Sequence[str], *, built: bool, fuzz_found: bool
) -> StackVerdict:
    if fuzz_found or any(each.state is CellState.NEW for each in cells.values()):
        return StackVerdict.FAILING
    if not built:
        return StackVerdict.UNBUILT
    if doubts:
        return StackVerdict.INCOMPLETE
    if any(each.behaviour and each.behaviour.flaky for each in cells.values()):
        return StackVerdict.FLAKY
    return StackVerdict.AS_EXPECTED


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
