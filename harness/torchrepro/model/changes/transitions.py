"""What changed between two results of one cell, and whether a move between stacks is safe."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum

from torchrepro.model.cells import signatures
from torchrepro.model.cells.failures import Failure
from torchrepro.model.cells.records import Absence, Cell, Expected
from torchrepro.model.errors import Exit
from torchrepro.shared.messages.outcomes import JUDGE_VERSION, Fault, FaultKind, Outcome


@dataclass(frozen=True)
class Behaviour:
    """The part of a cell's record that decides a transition."""

    outcome: Outcome
    checked: bool = True
    failure: Failure | None = None
    expected: Expected | None = None
    skip_reason: str | None = None
    absence: Absence | None = None
    flaky: bool = False
    """The failure passed one of the nightly's reruns."""
    judge: int = JUDGE_VERSION
    matches_report: bool = False

    @classmethod
    def of(cls, cell: Cell, judge: int = JUDGE_VERSION) -> Behaviour:
        reason = cell.message if cell.outcome is Outcome.SKIP else None
        return cls(
            cell.outcome,
            cell.checked,
            cell.failure,
            cell.expected,
            reason,
            cell.absence,
            judge=judge,
            matches_report=cell.matches_report,
        )

    @property
    def is_known(self) -> bool:
        return self.expected is Expected.KNOWN

    @property
    def is_silent(self) -> bool:
        return self.outcome is Outcome.WRONG

    @property
    def reason(self) -> str | None:
        return self.failure.signature if self.failure else self.skip_reason

    @property
    def headline(self) -> str:
        if self.outcome is Outcome.PASS and not self.checked:
            return "pass, unchecked"
        return signatures.headline(self.outcome.value, self.reason)


class Presumed(Enum):
    """What the advisories say of a cell's fault on a stack that has no result for the cell."""

    PRESENT = "present"
    ABSENT = "absent"


class Transition(Enum):
    BROKE = "broke"
    FIRST_FAILURE = "first failure"
    """It fails, and did not run before."""
    CHANGED = "changed"
    LOST = "lost"
    UNCHECKED = "unchecked"
    """It passes, but its values are no longer checked."""
    REJUDGED = "rejudged"
    """The verdict differs, but so does the judge's version, which alone could explain it."""
    UNDECIDED = "undecided"
    """It could not be set up, or nothing tells whether the old stack had its known failure."""
    FIXED = "fixed"
    ADDED = "added"
    STILL_FAILS = "still fails"
    STILL_PASSES = "still passes"
    NEVER_RAN = "never ran"


NEW_FAILURES = (Transition.BROKE, Transition.FIRST_FAILURE, Transition.CHANGED)
LOSSES = (Transition.LOST, Transition.UNCHECKED)
DOUBTS = (Transition.REJUDGED, Transition.UNDECIDED)
NOT_COMPARED = (Transition.ADDED, Transition.NEVER_RAN)
_STEADY = (Transition.STILL_FAILS, Transition.STILL_PASSES)


def between(old: Behaviour | Presumed | None, new: Behaviour | None) -> Transition:
    """None stands for a cell that the run lacks."""
    if not isinstance(old, Behaviour) or not old.outcome.ran:
        return _first_result(old, new)
    if new is None or not new.outcome.ran:
        return Transition.LOST
    found = _between_results(old, new)
    is_verdict = {old.outcome, new.outcome} <= {Outcome.PASS, Outcome.WRONG}
    if old.judge != new.judge and is_verdict and found not in _STEADY:
        return Transition.REJUDGED
    return found


def _between_results(old: Behaviour, new: Behaviour) -> Transition:
    if old.failure and new.failure:
        is_same = size_gap(old.failure, new.failure) == 0
        return Transition.STILL_FAILS if is_same else Transition.CHANGED
    if new.failure:
        return Transition.BROKE
    if not new.checked and _values_were_checked(old):
        return Transition.UNCHECKED
    return Transition.FIXED if old.failure else Transition.STILL_PASSES


def of_cells(old: Cell, new: Cell) -> Transition:
    """For two results of one judge."""
    return between(Behaviour.of(old), Behaviour.of(new))


def safety(found: Collection[Transition], *, is_complete: bool = True) -> Exit:
    """Whether a move is safe, unsafe or unknown, given its cells' transitions.

    `is_complete` is false if the new run was cut short, and so may lack cells that fail.
    """
    if any(each in NEW_FAILURES + LOSSES for each in found):
        return Exit.FAILED
    if not is_complete or any(each in DOUBTS for each in found):
        return Exit.UNKNOWN
    return Exit.OK if set(found) - set(NOT_COMPARED) else Exit.UNKNOWN


def judges_remark(old: int, new: int) -> str:
    return (
        f"the judge's version changed from {old} to {new}, "
        "so a different verdict on values says nothing of the stack"
    )


def size_gap(one: Failure, other: Failure) -> float:
    """How many powers of ten lie between two failures. It is infinite if more than sizes differ."""
    sizes, other_sizes = _sizes(one.faults), _sizes(other.faults)
    kinds = {(each.kind, each.phrase, each.has_unnamed_faults) for each in (one, other)}
    if len(kinds) > 1 or sizes.keys() != other_sizes.keys():
        return math.inf
    return max((abs(size - other_sizes[key]) for key, size in sizes.items()), default=0)


def _sizes(faults: Sequence[Fault]) -> dict[tuple[str, FaultKind], int]:
    return {(each.output, each.kind): each.order or 0 for each in faults}


def _first_result(old: Behaviour | Presumed | None, new: Behaviour | None) -> Transition:
    if new is None or new.outcome is Outcome.SKIP:
        return Transition.NEVER_RAN
    if new.outcome is Outcome.PASS:
        return Transition.ADDED
    if not new.failure:
        return Transition.UNDECIDED
    was_skipped = (
        isinstance(old, Behaviour)
        and old.outcome is Outcome.SKIP
        and old.absence is not Absence.NO_GPU
    )
    if was_skipped or not new.is_known or old is Presumed.ABSENT:
        return Transition.FIRST_FAILURE
    return Transition.ADDED if old is Presumed.PRESENT else Transition.UNDECIDED


def _values_were_checked(seen: Behaviour) -> bool:
    if seen.failure and seen.failure.faults:
        return True
    return seen.checked and seen.outcome in (Outcome.PASS, Outcome.WRONG)
