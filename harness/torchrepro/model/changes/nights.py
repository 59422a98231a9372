"""What a nightly learns beyond its runs: failed builds, reruns and bisected versions."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum

from torchrepro.model.cells.cell_ids import CellId
from torchrepro.model.cells.records import Cell
from torchrepro.model.errors import Exit
from torchrepro.shared.messages.outcomes import Outcome

FORMAT = 1


class JobStatus(Enum):
    STARTED = "started"
    """Still running, or killed along with the nightly that would have said so."""
    DONE = "done"
    UNBUILT = "unbuilt"
    STOPPED = "stopped"
    """Killed, cancelled, out of time, or unable to run the suite."""


@dataclass(frozen=True)
class ChangedCell:
    """A failure that the environment's last run did not have."""

    case: str
    variant: str
    mode: str
    signature: str | None = None
    reruns: int = 0
    passes: int = 0
    bisect: str | None = None
    """What bisecting found, or why it found nothing."""

    @classmethod
    def of(cls, cell: Cell) -> ChangedCell:
        return cls(*cell.id, cell.signature)

    @property
    def id(self) -> CellId:
        return CellId(self.case, self.variant, self.mode)

    @property
    def flaky(self) -> bool:
        return self.passes > 0

    @property
    def reading(self) -> str:
        if not self.reruns:
            return "not rerun"
        if self.flaky:
            return f"flaky: passed {self.passes} of {self.reruns} reruns"
        return f"passed none of {self.reruns} reruns"


@dataclass(frozen=True)
class FuzzFinding:
    """A fault that fuzzing confirmed."""

    operator: str
    trigger: str
    outcome: Outcome
    symptom: str
    mode: str
    cause: str
    """Equal for findings that are taken to be one fault, also on another night."""
    case: str
    """The path of its case file. A night's report has only the name."""
    advisory: str | None = None
    workarounds: tuple[str, ...] = ()

    @property
    def headline(self) -> str:
        return f"{self.operator} {self.symptom}"


@dataclass(frozen=True)
class NightlyFinding(FuzzFinding):
    source: str = ""
    """The text of its case file, so that a report can be copied by itself."""
    new: bool = False
    """No advisory covers it, and no earlier night of this environment and place found it."""


@dataclass(frozen=True)
class Fuzzing:
    seed: int
    seconds: float
    calls: int = 0
    operators: int = 0
    findings: tuple[NightlyFinding, ...] = ()
    problem: str | None = None
    """Why the fuzzing says nothing, or ended early."""

    @property
    def new(self) -> list[NightlyFinding]:
        return [each for each in self.findings if each.new]


@dataclass(frozen=True)
class JobReport:
    """One job: one environment in one place, on one night."""

    id: str
    started: str
    environment: str
    place: str
    """The hardware that was asked for. It is known even if nothing builds."""
    status: JobStatus = JobStatus.STARTED
    message: str | None = None
    run: str | None = None
    findings: tuple[ChangedCell, ...] = ()
    still_failing: int = 0
    fixed: int = 0
    slower: int = 0
    doubt: str | None = None
    """Why a finished run does not vouch for the stack."""
    known: tuple[ChangedCell, ...] = ()
    """Failures that began or changed, but that an expectation or advisory covers."""
    rejudged: tuple[ChangedCell, ...] = ()
    """Cells whose verdict changed along with the judge's version."""
    remark: str | None = None
    fuzz: Fuzzing | None = None


def exit_status(reports: Collection[JobReport]) -> Exit:
    fuzzed = [each.fuzz for each in reports if each.fuzz]
    has_broken = any(not finding.flaky for report in reports for finding in report.findings)
    if has_broken or any(each.new for each in fuzzed):
        return Exit.FAILED
    if not reports or any(each.status is not JobStatus.DONE or each.doubt for each in reports):
        return Exit.UNKNOWN
    return Exit.UNKNOWN if any(each.problem for each in fuzzed) else Exit.OK
