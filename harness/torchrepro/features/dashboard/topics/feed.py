"""What each run changed, as the feed and the pages both tell it."""

import uuid
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from torchrepro.features.dashboard.history.events import EventKind
from torchrepro.features.dashboard.history.overview import Overview, StackStatus, why_unfinished
from torchrepro.features.dashboard.topics import event_groups, fuzz_findings, upgrades
from torchrepro.features.dashboard.topics.event_groups import EventGroup
from torchrepro.features.dashboard.topics.upgrades import Upgrade
from torchrepro.model import text
from torchrepro.model.advisories.records import release
from torchrepro.services.history.store import parse_time

MOST_ENTRIES = 100
_MOST_LINES = 40


@dataclass(frozen=True)
class FeedItem:
    id: str
    when: datetime
    status: StackStatus
    summary: str
    groups: Sequence[EventGroup] = ()
    notes: Sequence[str] = ()
    is_of_fuzzing: bool = False

    @property
    def is_superseded(self) -> bool:
        """Whether a later run has finished where this job did not, or undone all of its changes."""
        if self.groups or self.is_of_fuzzing:
            return bool(self.groups) and all(group.first.undone for group in self.groups)
        return any(run.finished and run.when > self.when for run in self.status.history.runs[-1:])

    @property
    def title(self) -> str:
        return f"{self.status.title}: {self.summary}"

    @property
    def severity(self) -> tuple[int, bool]:
        return min(map(event_groups.severity, self.groups), default=(0, False))

    @property
    def lines(self) -> list[str]:
        """Those with an answer of bisect come first, so that a long list does not cut them off."""
        groups = sorted(self.groups, key=lambda group: not group.triage)
        return text.at_most(_MOST_LINES, [*self.notes, *map(_line, groups)])


def _line(group: EventGroup) -> str:
    """One for each case, as on the pages."""
    first, more = group.first, len(group.events) - 1
    kind = first.kind.words + (" (known)" if first.known else "")
    cells = first.cell.label + (f" and {more} more" if more else "")
    return " ".join(filter(None, [f"{kind}: {cells}: {first.detail}.", group.cause, group.triage]))


def urn(*parts: str) -> str:
    """The same at every build, so that a reader shows each entry once."""
    return uuid.uuid5(uuid.NAMESPACE_URL, ascii(("torchrepro", *parts))).urn


def entries(overview: Overview, groups: Sequence[EventGroup]) -> list[FeedItem]:
    """Newest first: each run that changed something, and each night that went wrong."""
    by_run = defaultdict(list)
    for group in groups:
        if group.first.kind is not EventKind.SLOW_ONCE:
            # A step shows a night or two late, so it needs an entry that nobody has marked as read.
            is_timing = group.first.kind in (EventKind.SLOWER, EventKind.FASTER)
            by_run[urn(group.run.header.id, "times" if is_timing else "outcomes")].append(group)
    found = [
        FeedItem(name, each[0].run.when, each[0].status, event_groups.tally(each), each)
        for name, each in by_run.items()
    ]
    for job, status in overview.unfinished_jobs:
        when, notes = parse_time(job.started), [job.message or ""]
        found.append(FeedItem(urn(job.id), when, status, why_unfinished(job), notes=notes))
    found += [
        FeedItem(urn(job.id, "doubt"), parse_time(job.started), status, job.doubt)
        for status in overview.stacks
        for run, job in status.history.reports.items()
        if job.doubt and urn(run, "outcomes") not in by_run
    ]
    found += filter(None, map(_of_fuzzing, fuzz_findings.nights(overview)))
    return sorted(found, key=lambda each: each.when, reverse=True)


def of_stacks(items: Sequence[FeedItem], moves: Sequence[Upgrade]) -> list[FeedItem]:
    """For the feed. A new judge is no news of a stack, and a new release is."""
    found = [each for each in items if not each.groups]
    for each in items:
        if groups := [g for g in each.groups if g.first.kind is not EventKind.REJUDGED]:
            found.append(replace(each, summary=event_groups.tally(groups), groups=groups))
    for move in moves:
        groups = [
            g for g in move.untold if g.first.kind not in (EventKind.REJUDGED, EventKind.LOST)
        ]
        history, (old, new) = move.new.history, map(upgrades.release_name, (move.old, move.new))
        if groups and not release(history.runs[-1].header.stack.torch).is_prerelease:
            when = history.runs[history.version_spans[-1].start].when
            summary = f"since {old}, {event_groups.tally(groups)}"
            found.append(FeedItem(urn(move.new.slug, old, new), when, move.new, summary, groups))
    return sorted(found, key=lambda each: each.when, reverse=True)[:MOST_ENTRIES]


def _of_fuzzing(night: fuzz_findings.FuzzNight) -> FeedItem | None:
    new = night.fuzzing.new
    if not (new or night.fuzzing.problem):
        return None
    summary = text.counted(len(new), "new fuzz finding") if new else "fuzzing said nothing"
    notes = [f"{each.headline}: {each.trigger}" for each in new]
    notes += [night.fuzzing.problem] if night.fuzzing.problem else []
    name = urn(night.run.header.id, "fuzz")
    return FeedItem(name, night.run.when, night.status, summary, (), notes, is_of_fuzzing=True)
