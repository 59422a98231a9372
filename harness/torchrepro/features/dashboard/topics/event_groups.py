"""Events gathered for reading: one group for each case, stack, run and kind."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torchrepro.features.dashboard.history import histories
from torchrepro.features.dashboard.history.events import Event, EventKind
from torchrepro.features.dashboard.history.overview import Overview, StackStatus
from torchrepro.model.changes.nights import ChangedCell
from torchrepro.services.history.summaries import RunSummary

_ORDER = {kind: place for place, kind in enumerate(EventKind)}


@dataclass(frozen=True)
class EventGroup:
    status: StackStatus
    events: Sequence[Event]

    @property
    def first(self) -> Event:
        return self.events[0]

    @property
    def run(self) -> RunSummary:
        return self.status.history.runs[self.first.at]

    @property
    def moved(self) -> str:
        """The versions that differ from the run before."""
        since = self.first.since
        return histories.differences(since.header, self.run.header) if since else ""

    @property
    def cause(self) -> str:
        """What else changed between the two runs. An edit is named first, as the likelier cause."""
        if not self.first.edited:
            return f"With {self.moved}." if self.moved else ""
        if not self.moved:
            return "The case was edited."
        return f"The case was edited, so this may not come from {self.moved}."

    @property
    def triage(self) -> str:
        """What the nightly's reruns and bisection found."""
        found = self.finding
        if not (found and (found.reruns or found.bisect)):
            return ""
        bisected = f" Bisect: {found.bisect}" if found.bisect else ""
        return f"{found.reading.capitalize()}.{bisected}"

    @property
    def finding(self) -> ChangedCell | None:
        report = self.status.history.reports.get(self.run.header.id)
        cells = {event.cell for event in self.events}
        found = [each for each in report.findings if each.id in cells] if report else []
        return max(found, key=lambda each: each.bisect is not None, default=None)


def of_events(status: StackStatus, events: Iterable[Event]) -> list[EventGroup]:
    """The worst first."""
    members = defaultdict(list)
    for each in events:
        since = each.since and each.since.header.id
        key = each.at, since, each.kind, each.cell.case, each.known, each.undone, each.edited
        members[key].append(each)
    return sorted((EventGroup(status, each) for each in members.values()), key=severity)


def severity(group: EventGroup) -> tuple[int, bool]:
    return _ORDER[group.first.kind], group.first.known


def gather(overview: Overview) -> list[EventGroup]:
    """Newest day first, and within a day the worst first."""
    found = [group for status in overview.stacks for group in of_events(status, status.events)]
    return sorted(found, key=lambda group: (-group.run.when.toordinal(), severity(group)))


def tally(groups: Iterable[EventGroup]) -> str:
    """Counted in cells, as `compare` counts. The pages and the feed take their counts from here."""
    ordered = sorted(groups, key=severity)
    counts = Counter(each.kind.words for group in ordered for each in group.events)
    return ", ".join(f"{number:,} {words}" for words, number in counts.items())
