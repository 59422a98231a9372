"""Events gathered for reading: one group for each case, stack, run and kind."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from torchrepro.features.dashboard import histories
from torchrepro.features.dashboard.events import Event, EventKind
from torchrepro.features.dashboard.overview import Overview, StackStatus
from torchrepro.model.nights import Finding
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
    def is_latest(self) -> bool:
        return self.run is self.status.history.runs[-1]

    @property
    def moved(self) -> str:
        """The versions that differ from the run before."""
        if self.first.since is None:
            return ""
        old = histories.software(self.status.history.runs[self.first.since].header)
        new = histories.software(self.run.header)
        return ", ".join(
            f"{name} {old[name] or 'absent'} \u2192 {new[name] or 'absent'}"
            for name in new
            if old[name] != new[name]
        )

    @property
    def finding(self) -> Finding | None:
        report = self.status.history.reports.get(self.run.header.id)
        cells = {event.cell for event in self.events}
        found = [each for each in report.findings if each.id in cells] if report else []
        return max(found, key=lambda each: each.bisect is not None, default=None)


def gather(overview: Overview) -> list[EventGroup]:
    """Newest day first, and within a day the worst first."""
    found = []
    for status in overview.stacks:
        members = defaultdict(list)
        for each in status.events:
            members[each.at, each.kind, each.cell.case, each.known, each.undone].append(each)
        found += [EventGroup(status, each) for each in members.values()]
    return sorted(
        found,
        key=lambda group: (
            -group.run.when.toordinal(),
            _ORDER[group.first.kind],
            group.first.known,
        ),
    )
