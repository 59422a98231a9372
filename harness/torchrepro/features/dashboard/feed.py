"""The Atom feed's entries, and the badges."""

from __future__ import annotations

import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

from torchrepro.features.dashboard import names
from torchrepro.features.dashboard.event_groups import EventGroup
from torchrepro.features.dashboard.events import EventKind
from torchrepro.features.dashboard.overview import Overview, StackStatus, why_unfinished
from torchrepro.features.dashboard.states import State, Verdict
from torchrepro.services.history.store import parse_time

_MOST_ENTRIES = 100
_MOST_LINES = 40
_COLOURS = {Verdict.SAFE: "#1a7f37", Verdict.FAILING: "#c62828", Verdict.FLAKY: "#7c3aad"}


@dataclass(frozen=True)
class Entry:
    id: str
    when: datetime
    title: str
    status: StackStatus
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


def entries(overview: Overview, groups: Sequence[EventGroup]) -> list[Entry]:
    """One for each run that changed something, and for each job that did not finish."""
    by_run = defaultdict(list)
    for group in groups:
        if group.first.kind is not EventKind.SLOW_ONCE:
            by_run[group.run.when, group.status, _is_timing(group)].append(group)
    newest = sorted(by_run, key=lambda each: each[0], reverse=True)[:_MOST_ENTRIES]
    found = [_entry(by_run[each]) for each in newest] + [
        Entry(
            urn(r.id),
            parse_time(r.started),
            f"{_title(c)}: {why_unfinished(r)}",
            c,
            [r.message or ""],
        )
        for r, c in overview.unfinished_jobs
    ]
    return sorted(found, key=lambda each: each.when, reverse=True)[:_MOST_ENTRIES]


def badges(overview: Overview) -> Iterator[Badge]:
    """An environment's badge shows its worst hardware. Each stack has its own as well."""
    by_name = defaultdict(list)
    for status in overview.stacks:
        by_name[status.name].append(status)
        yield _badge(status.slug, _title(status), status)
    for name, statuses in by_name.items():
        worst = min(statuses, key=lambda each: list(Verdict).index(each.verdict))
        yield _badge(names.slug(name), name, worst)


def _is_timing(group: EventGroup) -> bool:
    """A step shows a night or two late, so it needs an entry that no reader has marked as read."""
    return group.first.kind in (EventKind.SLOWER, EventKind.FASTER)


def _title(status: StackStatus) -> str:
    return f"{status.name} on {status.hardware}"


def _entry(groups: Sequence[EventGroup]) -> Entry:
    first = groups[0]
    counts = Counter(each.kind.value for group in groups for each in group.events)
    lines = [
        f"{each.kind.value}{' (known)' if each.known else ''}: {each.cell.label}: {each.detail}"
        for group in groups
        for each in group.events
    ]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"and {len(lines) - _MOST_LINES:,} more"]
    title = f"{_title(first.status)}: " + ", ".join(f"{n} {kind}" for kind, n in counts.items())
    lines = [first.moved, *lines] if first.moved else lines
    name = urn(first.run.header.id, "times" if _is_timing(first) else "outcomes")
    return Entry(name, first.run.when, title, first.status, lines)


def _badge(name: str, label: str, status: StackStatus) -> Badge:
    message = status.headline.lower()
    if status.verdict is Verdict.FAILING:
        message = f"{status.counts[State.NEW]} failing"
    elif status.verdict is Verdict.SAFE and State.KNOWN in status.counts:
        message += f", {status.counts[State.KNOWN]} known"
    if status.when:  # An image cannot tell that it has gone stale, so it gives its date.
        message += f" \u00b7 {status.when:%Y-%m-%d}"
    return Badge(name, names.shown(label)[:60], message, _COLOURS.get(status.verdict, "#8a5a00"))
