"""What a move between two measured stacks does to each fault. The advice is read from this."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum

from torchrepro.model.changes import transitions
from torchrepro.model.changes.transitions import Behaviour, Presumed, Transition
from torchrepro.model.errors import Exit
from torchrepro.model.known.triggers import Trigger

CellPair = tuple[Behaviour | Presumed | None, Behaviour | None]


class Effect(Enum):
    """Worst first: its letter in a table, its title, and what `compare` makes of such cells."""

    BRINGS = ("b", "Brings", Exit.FAILED)
    CHANGES = ("c", "Fails in another way, or in more cells", Exit.FAILED)
    MAY_BRING = ("m", "May bring: fails there, and did not run on yours", Exit.FAILED)
    LOST = ("l", "Not checked there", Exit.FAILED)
    UNSURE = ("u", "Could not be compared", Exit.UNKNOWN)
    UNMEASURED = ("n", "Run on neither", None)
    KEEPS = ("k", "Still there", Exit.OK)
    FIXES_PART = ("p", "Fixes in part", Exit.OK)
    FIXES = ("f", "Fixes", Exit.OK)
    PASSES = ("o", "", Exit.OK)
    NONE = ("-", "", None)

    def __init__(self, letter: str, title: str, status: Exit | None) -> None:
        self.letter, self.title, self.status = letter, title, status


HARMS = (Effect.BRINGS, Effect.CHANGES)
GAPS = (Effect.MAY_BRING, Effect.LOST, Effect.UNSURE, Effect.UNMEASURED)


@dataclass(frozen=True)
class Column:
    """One case in one family of modes."""

    case: str
    device: str
    compiled: bool
    is_recognisable: bool = False
    """Whether `check` can tell that a program reaches it."""


@dataclass(frozen=True)
class MeasuredStack:
    slug: str
    label: str
    torch: str
    cudnn: str | None
    hardware: str
    has_gpu: bool
    finished: bool
    moves: Mapping[str, str]
    """To each newer stack, newest first: a letter for each column, in capitals if it is silent."""


@dataclass(frozen=True)
class MoveTable:
    columns: tuple[Column, ...]
    stacks: tuple[MeasuredStack, ...]
    """The most fully measured first."""

    def knowing(self, triggers: Iterable[Trigger]) -> "MoveTable":
        """The triggers are derived after the table, so a stored one does not hold them."""
        known = {Column(each.case, each.device, each.compiled) for each in triggers}
        columns = (replace(each, is_recognisable=each in known) for each in self.columns)
        return replace(self, columns=tuple(columns))


def letter(cells: Sequence[CellPair], *, is_known_fault: bool) -> str:
    """For a column's cells. `is_known_fault` says that it fails on a stack of this device."""
    found = {transitions.between(*each) for each in cells}
    before = [old for old, _ in cells if isinstance(old, Behaviour) and old.failure]
    after = [new for _, new in cells if new and new.failure]
    was_silent, is_silent = (any(each.is_silent for each in side) for side in (before, after))
    # A release brings only what the old one was seen not to have: the fault, or its silence.
    is_new = (is_silent and not was_silent) or not before
    is_worse = not found.isdisjoint((Transition.BROKE, Transition.CHANGED))
    holds = {
        Effect.BRINGS: is_worse and is_new,
        Effect.CHANGES: is_worse,
        Effect.MAY_BRING: Transition.FIRST_FAILURE in found,
        Effect.LOST: not found.isdisjoint(transitions.LOSSES),
        Effect.UNSURE: not found.isdisjoint(transitions.DOUBTS),
        Effect.UNMEASURED: is_known_fault and not any(new for _, new in cells),
        Effect.NONE: found <= set(transitions.NOT_COMPARED),
        Effect.FIXES_PART: Transition.FIXED in found and after,
        Effect.KEEPS: after,
        Effect.FIXES: Transition.FIXED in found,
    }
    effect = next((each for each, is_so in holds.items() if is_so), Effect.PASSES)
    return effect.letter.upper() if (is_silent if after else was_silent) else effect.letter
