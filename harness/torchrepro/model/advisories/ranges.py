"""The ranges of releases that have a fault, and where another release stands against them."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum

from torchrepro.model.advisories.records import Advisory, ModeFamily, Sighting, Versions


class Status(Enum):
    """Worst first."""

    PRESENT = "present"
    LIKELY_PRESENT = "likely present"
    """It was not measured here, but was seen earlier, and either later too or with no fix known."""
    UNKNOWN = "unknown"
    LIKELY_ABSENT = "likely absent"
    """It was not measured here, but this is after its fix, or between two passes."""
    ABSENT = "absent"

    @property
    def rank(self) -> int:
        return list(Status).index(self)

    @property
    def is_present(self) -> bool:
        return self in (Status.PRESENT, Status.LIKELY_PRESENT)

    @property
    def is_absent(self) -> bool:
        return self in (Status.ABSENT, Status.LIKELY_ABSENT)


@dataclass(frozen=True)
class Range:
    """One stretch of releases that have a fault. A fault that came and went twice has two."""

    failures: tuple[Sighting, ...]
    """Oldest first."""
    passes: tuple[Sighting, ...]
    """Every pass in the settings of those failures, on any release."""
    before: Versions | None
    """The last pass before the first failure."""
    fixed: Versions | None
    """The first pass after the last failure."""

    @property
    def first(self) -> Versions:
        return self.failures[0].versions

    @property
    def last(self) -> Versions:
        return self.failures[-1].versions

    @property
    def family(self) -> ModeFamily:
        return ModeFamily.of(self.failures[0].mode)

    @property
    def modes(self) -> list[str]:
        return sorted({each.mode for each in self.failures})

    @property
    def hardware(self) -> list[str]:
        return sorted({each.hardware for each in self.failures})

    @property
    def needs_cudnn(self) -> bool:
        return self.first.cudnn is not None

    @property
    def is_silent(self) -> bool:
        return any(each.is_silent for each in self.failures)

    @property
    def matches_report(self) -> bool:
        return any(each.matches_report for each in self.failures)

    def failures_at(self, asked: Versions) -> list[Sighting]:
        """Those of these versions, or else of the nearest before them. Symptoms can change."""
        before = [each for each in self.failures if each.versions.is_at_most(asked)]
        newest = (before or self.failures[:1])[-1].versions.within(asked)
        return [each for each in self.failures if each.versions.is_same(newest)]

    def is_silent_at(self, asked: Versions) -> bool:
        return any(each.is_silent for each in self.failures_at(asked))

    def is_fixed_by(self, asked: Versions) -> bool:
        """A fix that came with cuDNN says nothing of a question that names only torch."""
        fixed = self.fixed
        return bool(fixed and fixed.is_at_most(asked) and _differ(fixed, self.last, asked))

    def starts_after(self, asked: Versions) -> bool:
        before = self.before
        return bool(before and asked.is_at_most(before) and _differ(before, self.first, asked))

    def status(self, asked: Versions) -> Status:
        if not asked.bears_on(self.first):
            return Status.UNKNOWN
        if any(each.versions.is_same(asked) for each in self.failures):
            return Status.PRESENT
        if self.is_fixed_by(asked) or self.starts_after(asked):
            if any(each.versions.is_same(asked) for each in self.passes):
                return Status.ABSENT
            is_above_a_pass = any(each.versions.is_at_most(asked) for each in self.passes)
            return Status.LIKELY_ABSENT if is_above_a_pass else Status.UNKNOWN
        has_begun = any(each.versions.is_at_most(asked) for each in self.failures)
        goes_on = self.fixed is None or asked.is_at_most(self.last)
        return Status.LIKELY_PRESENT if has_begun and goes_on else Status.UNKNOWN


def _differ(one: Versions, other: Versions, asked: Versions) -> bool:
    return not one.within(asked).is_same(other)


def of_advisory(advisory: Advisory) -> list[Range]:
    """For each variant and family of modes. Failures unlike the report's have their own ranges."""
    groups: dict[tuple[str, ModeFamily, bool], list[Sighting]] = defaultdict(list)
    for each in advisory.failures:
        groups[each.variant, ModeFamily.of(each.mode), each.matches_report].append(each)
    passes = [each for each in advisory.sightings if not each.failure]
    found = [each for failures in groups.values() for each in between(failures, passes)]
    return sorted(found, key=lambda each: (not each.matches_report, each.family))


def between(failures: Sequence[Sighting], passes: Iterable[Sighting]) -> list[Range]:
    """A pass bounds a range only in a mode, and on hardware, that failed in that range."""
    settings = {each.setting for each in failures}
    sightings = [(each, True) for each in failures]
    sightings += [(each, False) for each in passes if each.setting in settings]
    if not all(each.versions.cudnn for each in failures):  # It fails without cuDNN too.
        sightings = [(each.without_cudnn(), fails) for each, fails in sightings]
    sightings.sort(key=lambda row: row[0].versions.order)
    passed = [each for each, fails in sightings if not fails]
    found: list[Range] = []
    stretch: list[Sighting] = []
    for versions, group in itertools.groupby(sightings, lambda row: row[0].versions):
        here = list(group)
        if failing := [each for each, fails in here if fails]:
            stretch += failing
        elif any(_mends(each, stretch) for each, _ in here):
            found.append(_range(stretch, passed, versions, found))
            stretch = []
    return [*found, _range(stretch, passed, None, found)] if stretch else found


def _mends(passed: Sighting, stretch: Iterable[Sighting]) -> bool:
    return any(
        each.setting == passed.setting and each.versions.is_before(passed.versions)
        for each in stretch
    )


def _range(
    stretch: Sequence[Sighting],
    passed: Iterable[Sighting],
    fixed: Versions | None,
    earlier: Sequence[Range],
) -> Range:
    settings = {each.setting for each in stretch}
    passes = tuple(each for each in passed if each.setting in settings)
    before = [
        each.versions
        for each in passes
        if each.versions.is_before(stretch[0].versions)
        and not (earlier and each.versions.is_at_most(earlier[-1].last))
    ]
    return Range(tuple(stretch), passes, before[-1] if before else None, fixed)


def nearest(ranges: Iterable[Range], asked: Versions) -> Range:
    """The range that best explains a fault on these versions, or else the next one to come."""

    def distance(each: Range) -> tuple[bool, bool, int]:
        status = each.status(asked)
        return status.is_absent, each.is_fixed_by(asked), status.rank

    return min(ranges, key=distance)
