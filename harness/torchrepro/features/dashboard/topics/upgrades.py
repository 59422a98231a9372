"""Which stacks are newer than which, and what changes from each release to the next."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torchrepro.features.dashboard import names
from torchrepro.features.dashboard.history import events
from torchrepro.features.dashboard.history.events import Event
from torchrepro.features.dashboard.history.overview import StackStatus
from torchrepro.features.dashboard.topics import event_groups
from torchrepro.features.dashboard.topics.event_groups import EventGroup
from torchrepro.model.advisories import effects
from torchrepro.model.advisories.effects import Column, MeasuredStack, MoveTable
from torchrepro.model.advisories.records import ModeFamily, Versions, release
from torchrepro.model.advisories.weighing import Presumptions
from torchrepro.model.cells.cell_ids import CellId
from torchrepro.model.changes import transitions
from torchrepro.model.changes.moves import Move
from torchrepro.model.changes.transitions import Behaviour, Presumed, Transition


@dataclass(frozen=True)
class Upgrade:
    old: StackStatus
    new: StackStatus
    move: Move
    groups: Sequence[EventGroup]

    @property
    def untold(self) -> list[EventGroup]:
        """A change from a row to the next release's row is often one between two runs too."""
        told = {(e.kind, e.cell, e.at, e.since and e.since.path) for e in self.new.events}
        found = (each for group in self.groups for each in group.events)
        rest = [e for e in found if (e.kind, e.cell, e.at, e.since and e.since.path) not in told]
        return event_groups.of_events(self.new, rest)


def versions(status: StackStatus) -> Versions:
    stack = status.stack
    assert stack is not None
    return Versions(
        release(stack.torch), release(stack.cudnn) if stack.gpu and stack.cudnn else None
    )


def release_name(status: StackStatus) -> str:
    return f"torch {versions(status)}"


def label(status: StackStatus, stacks: Sequence[StackStatus]) -> str:
    """A stack's name is added only where it says more than its release."""
    twins = [each for each in _peers(status, stacks) if _place(each) == _place(status)]
    is_plain = len(twins) == 1 and re.match(r"(torch|conda)[- ]\d", status.name)
    return release_name(status) + ("" if is_plain else f" ({status.name})")


def newer(status: StackStatus, stacks: Sequence[StackStatus]) -> list[StackStatus]:
    """Newest first. Only on one kind of hardware is a difference down to the versions."""
    found = [each for each in _peers(status, stacks) if _place(each) > _place(status)]
    return sorted(found, key=_place, reverse=True)


def previous(status: StackStatus, stacks: Sequence[StackStatus]) -> StackStatus | None:
    """The release before it."""
    return max(
        (each for each in _peers(status, stacks) if _place(each) < _place(status)),
        key=lambda each: (_place(each), each.when),
        default=None,
    )


def _peers(status: StackStatus, stacks: Sequence[StackStatus]) -> list[StackStatus]:
    return [
        each for each in stacks if status.stack and each.stack and each.hardware == status.hardware
    ]


def _place(status: StackStatus) -> tuple[object, ...]:
    return versions(status).order


def as_old_side(
    status: StackStatus, cell: CellId, presumed: Presumptions
) -> Behaviour | Presumed | None:
    assert status.stack is not None
    return status.of(cell).behaviour or presumed.of(cell, status.stack)


def table(stacks: Sequence[StackStatus], presumed: Presumptions) -> MoveTable:
    """Every move to a newer stack. The site's advice and the terminal's both rest on it."""
    measured = [each for each in stacks if each.stack]
    measured.sort(key=lambda each: -len({cell.case for cell, s in each.cells.items() if s.ran}))
    cells: dict[tuple[str, ModeFamily], set[CellId]] = defaultdict(set)
    failing = set()
    for status in measured:
        for cell, each in status.cells.items():
            if each.behaviour and each.is_due:
                cells[cell.case, ModeFamily.of(cell.mode)].add(cell)
                failing.update([cell] if each.behaviour.failure else [])
    columns = dict(sorted(cells.items()))

    # Most columns look alike on most stacks, so each distinct look gets a number.
    numbers: dict[tuple[Any, ...], int] = {}

    def looks(side: Callable[[CellId], object]) -> list[int]:
        return [numbers.setdefault(tuple(map(side, c)), len(numbers)) for c in columns.values()]

    olds, news = {}, {}
    for status in measured:
        now = {cell: each.behaviour for cell, each in status.cells.items()}
        news[status] = looks(now.get)
        olds[status] = looks((now | {c: as_old_side(status, c, presumed) for c in failing}).get)
    sides = list(numbers)

    @functools.cache
    def letter(old: int, new: int, is_known_fault: bool) -> str:
        pairs = list(zip(sides[old], sides[new], strict=True))
        return effects.letter(pairs, is_known_fault=is_known_fault)

    def moves(old: StackStatus) -> dict[str, str]:
        devices = ("cpu", "cuda") if old.stack and old.stack.gpu else ("cpu",)
        known = [f.device in devices and bool(failing & c) for (_, f), c in columns.items()]
        ahead = newer(old, measured)
        return {new.slug: "".join(map(letter, olds[old], news[new], known)) for new in ahead}

    def described(status: StackStatus) -> MeasuredStack:
        own, last = versions(status), status.history.runs[-1]
        return MeasuredStack(
            status.slug,
            names.shown(label(status, measured)),
            str(own.torch),
            str(own.cudnn) if own.cudnn else None,
            names.shown(status.hardware),
            bool(last.header.stack.gpu),
            last.finished,
            moves(status),
        )

    return MoveTable(
        tuple(Column(names.shown(c), *family) for c, family in columns),
        tuple(map(described, measured)),
    )


def between_releases(stacks: Sequence[StackStatus], presumed: Presumptions) -> list[Upgrade]:
    pairs = [(previous(status, stacks), status) for status in stacks]
    return [_upgrade(old, new, presumed) for old, new in pairs if old]


def _upgrade(old: StackStatus, new: StackStatus, presumed: Presumptions) -> Upgrade:
    counts, found = Counter[Transition](), []
    compared = still_failing = 0
    for cell in sorted(old.cells.keys() | new.cells.keys()):
        before, after = old.of(cell), new.of(cell)
        was, now = before.behaviour, after.behaviour
        fails = bool(now and now.failure)
        transition = transitions.between(as_old_side(old, cell, presumed) if fails else was, now)
        counts[transition] += 1
        compared += before.ran and after.ran
        still_failing += bool(fails and was and was.failure)
        if kind := events.KINDS.get(transition):
            found.append(
                Event(
                    kind,
                    cell,
                    len(new.history.runs) - 1 if after.at is None else after.at,
                    events.detail(transition, was, now),
                    old.history.runs[-1 if before.at is None else before.at],
                    known=bool(now and now.is_known),
                    edited=events.is_edited(old.source_hash(cell), new.source_hash(cell)),
                )
            )
    move = Move(counts, compared, still_failing, new.history.runs[-1].finished)
    return Upgrade(old, new, move, event_groups.of_events(new, found))
