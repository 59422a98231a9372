"""What the nightly's fuzzing has found, one entry for each cause."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from torchrepro.features.dashboard import names
from torchrepro.features.dashboard.history.overview import Overview, StackStatus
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

    @property
    def slug(self) -> str:
        return names.slug(self.finding.operator, self.finding.cause)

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


def causes(every: Sequence[FuzzNight]) -> list[FuzzCause]:
    """Those that no advisory covers come first, and then the newest."""
    last, seen = {}, defaultdict(list)
    for night in every:
        for each in night.fuzzing.findings:
            last[each.operator, each.cause] = each
            seen[each.operator, each.cause].append(night)
    found = [FuzzCause(finding, seen[key]) for key, finding in last.items()]
    found.sort(key=lambda each: each.nights[0].run.when, reverse=True)
    return sorted(found, key=lambda each: each.finding.advisory is not None)
