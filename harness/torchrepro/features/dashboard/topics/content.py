"""All that the site has to say, worked out once for its pages, its feed and its data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta

from torchrepro.features.dashboard.history.events import EventKind
from torchrepro.features.dashboard.history.overview import Overview, StackStatus
from torchrepro.features.dashboard.topics import event_groups, faults, feed, fuzz_findings, upgrades
from torchrepro.features.dashboard.topics.case_pages import CasePage
from torchrepro.features.dashboard.topics.event_groups import EventGroup
from torchrepro.model.advisories.records import Advisories
from torchrepro.model.advisories.weighing import Presumptions

_NIGHT = timedelta(hours=20)
_WEEK = timedelta(days=7)


@dataclass(frozen=True)
class Content:
    overview: Overview
    cases: Mapping[str, CasePage]
    presumed: Presumptions
    groups: Sequence[EventGroup]
    entries: Sequence[feed.FeedItem]
    upgrades: Sequence[upgrades.Upgrade]
    picture: faults.Picture
    fuzz_nights: Sequence[fuzz_findings.FuzzNight]
    fuzz_causes: Sequence[fuzz_findings.FuzzCause]

    @property
    def last_night(self) -> list[feed.FeedItem]:
        """The worst first. What a later run has put right no longer leads."""
        updated = self.overview.updated
        found = [each for each in self.entries if updated and updated - each.when < _NIGHT]
        return sorted((e for e in found if not e.is_superseded), key=lambda each: each.severity)

    @property
    def other_device_results(self) -> int:
        return sum(not seen.is_due for s in self.overview.stacks for seen in s.cells.values())

    @property
    def found_here(self) -> list[CasePage]:
        return [case for case in self.cases.values() if case.info.kind == "found"]

    @property
    def ran_last_night(self) -> list[StackStatus]:
        updated = self.overview.updated
        return [s for s in self.overview.stacks if updated and s.when and updated - s.when < _NIGHT]

    def last_week(self, *kinds: EventKind) -> list[EventGroup]:
        """What happened in the last week of results, and still holds."""
        updated = self.overview.updated
        return [
            group
            for group in self.groups
            if updated and updated - group.run.when <= _WEEK
            if group.first.kind in kinds and not group.first.undone
        ]


def assemble(overview: Overview, cases: Mapping[str, CasePage], advisories: Advisories) -> Content:
    groups, presumed = event_groups.gather(overview), Presumptions(advisories)
    nights = fuzz_findings.nights(overview)
    return Content(
        overview,
        cases,
        presumed,
        groups,
        feed.entries(overview, groups),
        upgrades.between_releases(overview.stacks, presumed),
        faults.draw(overview, cases, advisories),
        nights,
        fuzz_findings.causes(nights, advisories),
    )
