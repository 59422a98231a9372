"""What the nightly's fuzzing has found, one entry for each cause."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torchrepro.features.dashboard import names
from torchrepro.features.dashboard.history.overview import Overview, StackStatus
from torchrepro.model.advisories import ranges
from torchrepro.model.advisories.records import Advisories, ModeFamily, Versions
from torchrepro.model.changes.nights import Fuzzing, NightlyFinding
from torchrepro.services.history.summaries import RunSummary


@dataclass(frozen=True)
class FuzzNight:
    status: StackStatus
    run: RunSummary
    fuzzing: Fuzzing


@dataclass(frozen=True)
class FuzzCause:
    finding: NightlyFinding
    """As it was last found."""
    nights: Sequence[FuzzNight]
    """Oldest first."""
    twin: int
    """How many faults of the same cause were found before it."""

    @property
    def slug(self) -> str:
        return names.slug(self.finding.operator, self.finding.cause) + f"-{self.twin}" * (
            self.twin > 0
        )

    @property
    def file_name(self) -> str:
        return f"case_{self.slug.replace('-', '_')}.py"

    @property
    def stacks(self) -> list[StackStatus]:
        return list(dict.fromkeys(each.status for each in self.nights))


def nights(overview: Overview) -> list[FuzzNight]:
    """Oldest first."""
    found = [
        FuzzNight(status, run, report.fuzz)
        for status in overview.stacks
        for run in status.history.runs
        if (report := status.history.reports.get(run.header.id)) and report.fuzz
    ]
    return sorted(found, key=lambda each: each.run.when)


def causes(every: Sequence[FuzzNight], advisories: Advisories) -> list[FuzzCause]:
    """Those that no advisory covers come first, and then the newest.

    One cause can cover several faults. Two findings of it are one if their advisory or trigger is.
    """
    by_cause: dict[tuple[str, str], list[FuzzCause]] = defaultdict(list)
    for night in every:
        for stored in night.fuzzing.findings:
            each, earlier = (
                _as_known_today(stored, night, advisories),
                by_cause[stored.operator, stored.cause],
            )
            same = (
                at
                for at, one in enumerate(earlier)
                if one.nights[-1] is not night
                and (one.finding.advisory == each.advisory or one.finding.trigger == each.trigger)
            )
            at = next(same, len(earlier))
            before = earlier[at].nights if at < len(earlier) else ()
            earlier[at : at + 1] = [FuzzCause(each, [*before, night], at)]
    found = [each for members in by_cause.values() for each in members]
    found.sort(key=lambda each: each.nights[0].run.when, reverse=True)
    return sorted(found, key=lambda each: each.finding.advisory is not None)


def _as_known_today(found: NightlyFinding, night: FuzzNight, known: Advisories) -> NightlyFinding:
    """A fault that has since been seen fixed before that night's release cannot be this one."""
    advisory = known.by_case.get(found.advisory or "")
    asked, family = Versions.of(night.run.header.stack, found.mode), ModeFamily.of(found.mode)
    own = [r for r in ranges.of_advisory(advisory) if r.family == family] if advisory else []
    is_gone = own and all(each.status(asked).is_absent for each in own)
    return replace(found, advisory=None) if is_gone else found
