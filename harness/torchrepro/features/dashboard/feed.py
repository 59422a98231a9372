"""The Atom feed's entries, and the badges."""

from __future__ import annotations

import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

from torchrepro.features.dashboard import names
from torchrepro.features.dashboard.board import Board, Column, trouble
from torchrepro.features.dashboard.changes import Kind
from torchrepro.features.dashboard.digests import moment
from torchrepro.features.dashboard.news import Item
from torchrepro.features.dashboard.states import State, Verdict

_MOST_ENTRIES = 100
_MOST_LINES = 40
_COLOURS = {Verdict.SAFE: "#1a7f37", Verdict.FAILING: "#c62828", Verdict.FLAKY: "#7c3aad"}


@dataclass(frozen=True)
class Entry:
    id: str
    when: datetime
    title: str
    column: Column
    lines: Sequence[str]


@dataclass(frozen=True)
class Badge:
    name: str
    label: str
    message: str
    colour: str


def urn(*parts: str) -> str:
    """The same at every build, so that a reader shows each entry once."""
    return uuid.uuid5(uuid.NAMESPACE_URL, ascii(("torchrepro", *parts))).urn


def entries(board: Board, items: Sequence[Item]) -> list[Entry]:
    """One for each run that changed something, and for each job that did not finish."""
    by_run = defaultdict(list)
    for item in items:
        if item.first.kind is not Kind.SLOW_ONCE:
            by_run[item.run.when, item.column, _is_timing(item)].append(item)
    newest = sorted(by_run, key=lambda each: each[0], reverse=True)[:_MOST_ENTRIES]
    found = [_entry(by_run[each]) for each in newest] + [
        Entry(urn(r.id), moment(r.started), f"{_title(c)}: {trouble(r)}", c, [r.message or ""])
        for r, c in board.setbacks
    ]
    return sorted(found, key=lambda each: each.when, reverse=True)[:_MOST_ENTRIES]


def badges(board: Board) -> Iterator[Badge]:
    """An environment's badge shows its worst hardware. Each stack has its own as well."""
    by_name = defaultdict(list)
    for column in board.columns:
        by_name[column.track.name].append(column)
        yield _badge(column.slug, _title(column), column)
    for name, columns in by_name.items():
        worst = min(columns, key=lambda each: list(Verdict).index(each.verdict))
        yield _badge(names.slug(name), name, worst)


def _is_timing(item: Item) -> bool:
    """A step shows a night or two late, so it needs an entry that no reader has marked as read."""
    return item.first.kind in (Kind.SLOWER, Kind.FASTER)


def _title(column: Column) -> str:
    return f"{column.track.name} on {column.track.hardware}"


def _entry(items: Sequence[Item]) -> Entry:
    first = items[0]
    counts = Counter(change.kind.value for item in items for change in item.changes)
    lines = [
        f"{each.kind.value}{' (known)' * each.known}: {each.key[0]}[{each.key[1]}-{each.key[2]}]: "
        f"{each.detail}"
        for item in items
        for each in item.changes
    ]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"and {len(lines) - _MOST_LINES:,} more"]
    title = f"{_title(first.column)}: " + ", ".join(f"{n} {kind}" for kind, n in counts.items())
    lines = [first.moved, *lines] if first.moved else lines
    name = urn(first.run.header.id, "times" if _is_timing(first) else "outcomes")
    return Entry(name, first.run.when, title, first.column, lines)


def _badge(name: str, label: str, column: Column) -> Badge:
    message = column.headline.lower()
    if column.verdict is Verdict.FAILING:
        message = f"{column.counts[State.NEW]} failing"
    elif column.verdict is Verdict.SAFE and State.KNOWN in column.counts:
        message += f", {column.counts[State.KNOWN]} known"
    if column.when:  # An image cannot tell that it has gone stale, so it gives its date.
        message += f" \u00b7 {column.when:%Y-%m-%d}"
    return Badge(name, names.shown(label)[:60], message, _COLOURS.get(column.verdict, "#8a5a00"))
