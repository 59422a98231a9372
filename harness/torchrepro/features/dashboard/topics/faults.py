"""Each fault across the releases: from the bundled advisories, and from the site's own runs."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torchrepro.features.dashboard.history.histories import StackHistory
from torchrepro.features.dashboard.history.overview import Overview
from torchrepro.features.dashboard.topics.case_pages import CasePage
from torchrepro.model.advisories import deriving, ranges, report
from torchrepro.model.advisories.ranges import Range, Status
from torchrepro.model.advisories.records import (
    Advisories,
    Advisory,
    ModeFamily,
    Sighting,
    Versions,
    hardware_of,
    release,
)
from torchrepro.model.cells import signatures
from torchrepro.model.cells.records import main_versions
from torchrepro.services.history import archive


class Mark(NamedTuple):
    """How a fault stands on one release."""

    look: str
    words: str


@dataclass(frozen=True)
class FaultRow:
    """One case's fault in one family of modes."""

    case: CasePage
    family: ModeFamily
    ranges: Sequence[Range]
    bar: Sequence[Mark | None]
    """One for each of the picture's columns. None stands where that part is beside the point."""

    @property
    def is_silent(self) -> bool:
        return any(each.is_silent for each in self.ranges)

    @property
    def silence(self) -> str:
        kinds = {each.is_silent for found in self.ranges for each in found.failures}
        return ("silent" if all(kinds) else "silent on some stacks") if any(kinds) else ""

    @property
    def is_unlike_report(self) -> bool:
        return bool(self.case.report) and not any(each.matches_report for each in self.ranges)

    @property
    def found_in(self) -> str:
        return report.found_in(min(self.ranges, key=lambda each: each.first.order))

    @property
    def fixed_in(self) -> str | None:
        """Once every variant is fixed."""
        if not all(each.fixed for each in self.ranges):
            return None
        return report.fixed_in(max(self.ranges, key=lambda each: (each.fixed or each.last).order))


@dataclass(frozen=True)
class Extent:
    """A line of a case's advisory."""

    where: str
    found_in: str
    fixed_in: str | None
    matches_report: bool


@dataclass(frozen=True)
class FaultHistory:
    advisory: Advisory
    rows: Sequence[FaultRow]

    @functools.cached_property
    def extents(self) -> dict[Extent, list[str]]:
        """With the variants that each holds for. Those with the report's symptom come first."""
        found = defaultdict(list)
        for each in (each for row in self.rows for each in row.ranges):
            where = report.where(self.advisory, each)
            line = Extent(where, report.found_in(each), report.fixed_in(each), each.matches_report)
            found[line].append(each.failures[0].variant)
        return dict(sorted(found.items(), key=lambda pair: not pair[0].matches_report))

    @property
    def symptoms(self) -> list[tuple[str, bool, str]]:
        """Each way in which it has failed, the report's first: whether silently, and where."""
        ways: dict[object, list[Sighting]] = defaultdict(list)
        for each in sorted(self.advisory.failures, key=lambda each: not each.matches_report):
            assert each.failure
            ways[each.failure.kind, None if each.is_silent else each.failure.phrase].append(each)
        return [
            (signatures.headline(f.kind.value, f.signature), seen[0].is_silent, _places(seen))
            for seen in ways.values()
            if (f := seen[0].failure)
        ]


def _places(seen: Sequence[Sighting]) -> str:
    releases = defaultdict(list)
    for each in sorted(seen, key=lambda each: each.versions.order):
        releases[ModeFamily.of(each.mode)].append(str(each.without_cudnn().versions))
    return "; ".join(f"{on}: {', '.join(dict.fromkeys(v))}" for on, v in sorted(releases.items()))


@dataclass(frozen=True)
class Picture:
    columns: Sequence[Versions]
    """The releases of torch, and then those of cuDNN."""
    faults: Mapping[str, FaultHistory]

    @property
    def sections(self) -> dict[ModeFamily, list[FaultRow]]:
        """Faults that last longest come first, and silent ones before the others."""

        def place(row: FaultRow) -> tuple[object, ...]:
            there = [
                at
                for at, each in enumerate(row.bar)
                if each and "present" in each.look and self.columns[at].torch
            ]
            return -max(there, default=0), not row.is_silent, min(there, default=0)

        found = defaultdict(list)
        for row in sorted((row for each in self.faults.values() for row in each.rows), key=place):
            found[row.family].append(row)
        return dict(sorted(found.items()))


def draw(overview: Overview, cases: Mapping[str, CasePage], bundled: Advisories) -> Picture:
    own = defaultdict(list)
    for status in overview.stacks:
        for name, sighting in _own_sightings(status.history, bundled):
            own[name].append(sighting)
    measured = {each.versions for found in own.values() for each in found}
    advisories = []
    for name, case in cases.items():
        published = bundled.by_case.get(name) if case.source and case.source.bundled else None
        sightings = {*own[name], *(published.sightings if published else ())}
        if any(each.failure for each in sightings):
            said = deriving.crash_messages(each.cell for each in case.results.values())
            said += published.crash_messages if published else ()
            advisories.append(
                Advisory(name, "", case.report, "", None, deriving.in_order(sightings), said)
            )
            measured |= {each.versions for each in sightings}
    columns = [
        *map(Versions, sorted({each.torch for each in measured if each.torch})),
        *(Versions(None, each) for each in sorted({each.cudnn for each in measured if each.cudnn})),
    ]
    return Picture(
        columns, {each.case: _fault(cases[each.case], each, columns) for each in advisories}
    )


def _fault(case: CasePage, advisory: Advisory, columns: Sequence[Versions]) -> FaultHistory:
    by_family = defaultdict(list)
    for each in ranges.of_advisory(advisory):
        by_family[each.family].append(each)
    rows = [
        FaultRow(case, family, found, [_mark(advisory, found, column) for column in columns])
        for family, found in sorted(by_family.items())
    ]
    return FaultHistory(advisory, rows)


def _mark(advisory: Advisory, found: Sequence[Range], column: Versions) -> Mark | None:
    statuses = [(each.status(column), each) for each in found if column.bears_on(each.first)]
    if not statuses:
        return None
    worst = min((status for status, _ in statuses), key=lambda each: each.rank)
    said = worst.value + ("" if worst in (Status.PRESENT, Status.ABSENT) else ", not measured")
    if worst.is_present:
        is_silent = any(each.is_silent_at(column) for status, each in statuses if status is worst)
        return Mark(f"{worst.name.lower()} {'silent' if is_silent else 'loud'}", said)
    has_passed = any(
        ModeFamily.of(each.mode) == found[0].family
        and each.versions.bears_on(column)
        and each.versions.is_same(column)
        for each in advisory.sightings
        if not each.failure
    )
    if has_passed and worst is not Status.ABSENT:
        return Mark("partly", "passed, but not every variant and hardware that shows it was run")
    return Mark(worst.name.lower(), said)


def _own_sightings(history: StackHistory, bundled: Advisories) -> Iterator[tuple[str, Sighting]]:
    """Each cell's last result on each release, by the stack's present judge and source.

    Published runs are in the advisories already. Of torch's nightly builds only the newest counts.
    """
    spans = {
        main_versions(header.stack): span
        for span in history.version_spans
        if (header := history.runs[span.start].header).judge == history.runs[-1].header.judge
        and (span is history.version_spans[-1] or not release(header.stack.torch).is_prerelease)
    }
    is_own = [not archive.is_published(run.header) for run in history.runs]
    for cell, series in history.cells.items() if any(is_own) else ():
        advisory = bundled.by_case.get(cell.case)
        newest = series.latest(range(len(history.runs))) or 0
        for span in spans.values():
            at = series.latest(span)
            if at is None or not is_own[at] or series.source_hash(at) != series.source_hash(newest):
                continue
            seen, stack = series.behaviours[at], history.runs[at].header.stack
            if seen and seen.outcome.ran and (seen.failure or seen.checked):
                sighting = Sighting(
                    cell.variant,
                    cell.mode,
                    hardware_of(stack, cell.device),
                    Versions.of(stack, cell.mode, advisory.package if advisory else None),
                    seen.failure,
                    seen.matches_report,
                )
                yield cell.case, sighting
