"""How a cell stands today, and what a stack's cells add up to."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from enum import Enum

from torchrepro.features.dashboard.histories import CellHistory, StackHistory
from torchrepro.model import text
from torchrepro.model.cells.cell_ids import CellId
from torchrepro.model.cells.records import Absence, Expected
from torchrepro.model.changes import transitions
from torchrepro.model.changes.transitions import Behaviour, Transition
from torchrepro.shared.messages.outcomes import Outcome

_FLAKY_FOR_RUNS = 7
RETIRED_AFTER = timedelta(days=7)
LEAST_TRIED = 2 / 3  # Another stack may have run the heavy cells, which are on request.
_LEAST_CHECKED = 0.5


class State(Enum):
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


COUNTED = tuple(state for state in State if state is not State.OTHER_DEVICE)


class StackVerdict(Enum):
    """How a stack stands against what is known of it, worst first. Only a move can be safe."""

    FAILING = ("Failing", State.NEW)
    UNBUILT = ("Did not build", State.INCONCLUSIVE)
    INCOMPLETE = ("Incomplete", State.UNCHECKED)
    FLAKY = ("Flaky", State.FLAKY)
    AS_EXPECTED = ("As expected", State.PASS)
    RETIRED = ("Retired", State.SKIPPED)

    def __init__(self, word: str, looks: State) -> None:
        self.word, self.looks = word, looks


@dataclass(frozen=True)
class CellStatus:
    state: State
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
        return self.state is not State.OTHER_DEVICE


def state_of(seen: Behaviour | None) -> State:
    """The state that one result gives, without the cell's history."""
    if seen is None:
        return State.NOT_RUN
    if seen.absence is Absence.OTHER_DEVICE:
        return State.OTHER_DEVICE
    if not seen.outcome.ran:
        return State.SKIPPED if seen.outcome is Outcome.SKIP else State.INCONCLUSIVE
    if seen.outcome.failed:
        if seen.flaky:
            return State.FLAKY
        return State.KNOWN if seen.is_known else State.NEW
    if not seen.checked:
        return State.UNCHECKED
    return State.FIXED if seen.expected is Expected.FIXED else State.PASS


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
        elif (last := state_of(series.behaviours[at])) is not State.OTHER_DEVICE:
            found[cell] = CellStatus(State.NOT_RUN, left_failing=last is State.NEW)
    return found


def _status(series: CellHistory, at: int, span: range) -> CellStatus:
    seen = series.behaviours[at]
    state = state_of(seen)
    if state in (State.PASS, State.FIXED):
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
            state = State.FLAKY
        elif transitions.between(next(earlier, None), seen) is Transition.FIXED:
            state = State.FIXED
    return CellStatus(state, at, seen)


def gaps(
    cells: Mapping[CellId, CellStatus], due: Collection[CellId], cases: Collection[str]
) -> list[str]:
    """Why too little ran to vouch for a stack. `due` and `cases` are what it is measured by."""
    counts = Counter(cells[cell].state if cell in cells else State.NOT_RUN for cell in due)
    tried = {cell.case for cell, each in cells.items() if each.state is not State.NOT_RUN}
    unjudged = (State.NOT_RUN, State.SKIPPED, State.UNCHECKED, State.INCONCLUSIVE)
    checked = len(due) - sum(counts[state] for state in unjudged)
    found = []
    if len(tried & set(cases)) < LEAST_TRIED * len(cases):
        found.append(f"only {len(tried & set(cases))} of {len(cases)} cases were tried")
    elif not due:
        found.append("no cell ran on its device")
    elif counts[State.NOT_RUN] > (1 - LEAST_TRIED) * len(due):
        found.append(f"{counts[State.NOT_RUN]:,} of {len(due):,} cells were not run")
    elif checked < _LEAST_CHECKED * len(due):
        found.append(f"only {checked:,} of {len(due):,} cells ran and were checked")
    if left := sum(each.left_failing for each in cells.values()):
        found.append(
            f"{text.counted(left, 'cell')} failed on earlier versions and did not run since"
        )
    if unsure := sum(each.state is State.INCONCLUSIVE for each in cells.values()):
        found.append(f"{text.counted(unsure, 'cell')} could not be set up")
    return found


def verdict(
    cells: Mapping[CellId, CellStatus], doubts: Sequence[str], *, built: bool, fuzz_found: bool
) -> StackVerdict:
    if fuzz_found or any(each.state is State.NEW for each in cells.values()):
        return StackVerdict.FAILING
    if not built:
        return StackVerdict.UNBUILT
    if doubts:
        return StackVerdict.INCOMPLETE
    if any(each.behaviour and each.behaviour.flaky for each in cells.values()):
        return StackVerdict.FLAKY
    return StackVerdict.AS_EXPECTED
