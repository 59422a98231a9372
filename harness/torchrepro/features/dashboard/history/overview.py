"""The whole picture: how each stack stands, and what has happened on it."""

import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from torchrepro.features.dashboard import names
from torchrepro.features.dashboard.history import events, histories, states
from torchrepro.features.dashboard.history.events import Event, EventKind
from torchrepro.features.dashboard.history.histories import StackHistory
from torchrepro.features.dashboard.history.states import CellState, CellStatus, StackVerdict
from torchrepro.model import text
from torchrepro.model.advisories.records import ModeFamily
from torchrepro.model.cells.cell_ids import CellId
from torchrepro.model.cells.modes import MODES
from torchrepro.model.cells.records import StackId, main_versions
from torchrepro.model.changes.nights import JobReport, JobStatus
from torchrepro.model.changes.steps import LevelShift
from torchrepro.services.history.archive import Archive, DamagedFile
from torchrepro.services.history.store import parse_time
from torchrepro.shared.messages.stacks import Stack

_ABSENT = CellStatus(CellState.NOT_RUN)
_Suite = Mapping[ModeFamily, set[tuple[str, str]]]


@dataclass(frozen=True, eq=False)
class StackStatus:
    """One stack on the dashboard."""

    history: StackHistory
    cells: Mapping[CellId, CellStatus]
    """Every cell of its suite, also those that it has not run. All counts are taken from here."""
    verdict: StackVerdict
    doubts: Sequence[str]
    narrow: bool
    """Whether its nightly picks out only a small part of the bundled suite."""
    unfinished_job: JobReport | None
    """The newest nightly job, if it did not finish."""
    steps: Mapping[CellId, Sequence[LevelShift]]
    events: Sequence[Event]

    @property
    def name(self) -> str:
        return self.history.id.name

    @property
    def hardware(self) -> str:
        return self.history.id.hardware

    @functools.cached_property
    def slug(self) -> str:
        return names.slug(*self.history.id)

    @property
    def stack(self) -> Stack | None:
        return self.history.runs[-1].header.stack if self.history.runs else None

    @property
    def title(self) -> str:
        return f"{self.name} on {self.hardware}"

    @property
    def when(self) -> datetime | None:
        return self.history.runs[-1].when if self.history.runs else None

    @property
    def headline(self) -> str:
        if self.verdict is StackVerdict.AS_EXPECTED and self.narrow:
            ran = {cell.case for cell, each in self.cells.items() if each.ran}
            return f"{self.verdict.word} on {text.counted(len(ran), 'case')}"
        return self.verdict.word

    def faults(self, state: CellState) -> tuple[int, int]:
        """How many cases fail so, in however many cells, and how many of them silently."""
        found = [(cell.case, s.behaviour) for cell, s in self.cells.items() if s.state is state]
        silent = {case for case, seen in found if seen and seen.is_silent}
        return len({case for case, _ in found}), len(silent)

    @functools.cached_property
    def fault_words(self) -> str:
        counts = {
            f"{state.word} fault": self.faults(state) for state in (CellState.NEW, CellState.KNOWN)
        }
        parts = [
            f"{text.counted(number, noun)} ({silent} silent)"
            for noun, (number, silent) in counts.items()
            if number
        ]
        if fuzzed := self.history.new_fuzz_findings:
            parts.insert(0, text.counted(fuzzed, "new fuzz finding"))
        return ", ".join(parts)

    @property
    def summary(self) -> str:
        """The same words stand on the pages, on the badges, in the data and in the terminal."""
        return ", ".join(filter(None, [self.headline.lower(), self.fault_words]))

    @functools.cached_property
    def counts(self) -> dict[CellState, int]:
        counts = Counter(each.state for each in self.cells.values())
        return {state: counts[state] for state in states.COUNTED if counts[state]}

    @functools.cached_property
    def modes(self) -> list[str]:
        return in_order({cell.mode for cell, each in self.cells.items() if each.is_due})

    def of(self, cell: CellId) -> CellStatus:
        return self.cells.get(cell, _ABSENT)

    def source_hash(self, cell: CellId) -> str | None:
        at = self.of(cell).at
        return None if at is None else self.history.cells[cell].source_hash(at)


@dataclass(frozen=True)
class Overview:
    stacks: Sequence[StackStatus]
    """GPUs first, then the newest versions first."""
    updated: datetime | None
    damaged: Sequence[DamagedFile]
    unfinished_jobs: Sequence[tuple[JobReport, StackStatus]]
    """Every nightly job that did not finish, oldest first."""
    untried: Collection[str]
    """Bundled cases with no result."""


def in_order(modes: Collection[str]) -> list[str]:
    return [mode for mode in MODES if mode in modes] + sorted(set(modes) - set(MODES))


def assemble(archive: Archive, bundled: Collection[str] = ()) -> Overview:
    by_stack = histories.by_stack(archive)
    stack_of = _stacks_of_jobs(archive)
    newest = {(report.environment, report.place): report for report in archive.reports}
    unfinished_jobs = {stack_of[r.id]: r for r in newest.values() if r.status is not JobStatus.DONE}
    times = [run.when for run in archive.runs] + [parse_time(r.started) for r in archive.reports]
    updated = max(times, default=None)
    # A stack that never ran is shown while the nightly still tries it, until someone runs it.
    made_by_jobs = {report.run for report in archive.reports}
    by_hand = [run for run in archive.runs if run.header.id not in made_by_jobs]
    for stack, report in unfinished_jobs.items():
        since = [run for run in by_hand if run.when > parse_time(report.started)]
        if any(run.header.environment == report.environment for run in since):
            continue
        if updated and updated - parse_time(report.started) <= states.RETIRED_AFTER:
            by_stack.setdefault(stack, StackHistory(stack))
    cells = {stack: states.cell_statuses(history) for stack, history in by_stack.items()}
    suite = _suite(cells.values())
    recorded = {cell.case for each in cells.values() for cell in each}
    untried = set(bundled) - recorded if recorded & set(bundled) else set()
    statuses = {
        stack: _stack_status(
            history, cells[stack], suite, untried, unfinished_jobs.get(stack), archive, by_stack
        )
        for stack, history in by_stack.items()
    }
    stopped = [r for r in archive.reports if r.status in (JobStatus.UNBUILT, JobStatus.STOPPED)]
    return Overview(
        sorted(statuses.values(), key=_rank, reverse=True),
        updated,
        archive.damaged,
        [(job, statuses[stack_of[job.id]]) for job in stopped if stack_of[job.id] in statuses],
        sorted(untried),
    )


def _stacks_of_jobs(archive: Archive) -> dict[str, StackId]:
    """A job with no run belongs where the last job of its environment and place did."""
    owners = {run.header.id: run.header.stack_id for run in archive.runs}
    usual: dict[StackId, StackId] = {}
    stack_of = {}
    for report in archive.reports:
        asked = StackId(report.environment, report.place)
        usual[asked] = stack_of[report.id] = owners.get(report.run or "") or usual.get(asked, asked)
    return stack_of


def _suite(every: Collection[Mapping[CellId, CellStatus]]) -> _Suite:
    """The variants that any stack has tried. Only some of a device's are compiled."""
    found = defaultdict(set)
    for cells in every:
        for cell, each in cells.items():
            if each.is_due:
                found[ModeFamily.of(cell.mode)].add((cell.case, cell.variant))
    return found


def _stack_status(
    history: StackHistory,
    cells: Mapping[CellId, CellStatus],
    suite: _Suite,
    untried: set[str],
    job: JobReport | None,
    archive: Archive,
    rows: Mapping[StackId, StackHistory],
) -> StackStatus:
    steps = events.steps_of(history)
    found = events.of_stack(history, steps, histories.with_row_before(history, rows.values()))
    doubts, narrow = [], False
    if history.runs:
        last = history.runs[-1]
        if job and job.run != last.header.id and parse_time(job.started) < last.when:
            job = None  # Someone has run it since.
        device = "cuda" if last.header.stack.gpu else "cpu"
        modes = {name for name, mode in MODES.items() if mode.default and mode.device == device}
        if history.reports:  # A nightly states its suite. A lone run may be of a single cell.
            modes = {cell.mode for cell in cells if cell.device == device} or modes
        due = sorted(CellId(*each, mode) for mode in modes for each in suite[ModeFamily.of(mode)])
        cases = {cell.case for cell in due}
        if history.reports:
            narrow = len(cases) < states.LEAST_TRIED * len(cases | untried)
        else:
            cases |= untried
        cells = dict.fromkeys(due, _ABSENT) | dict(cells)
        doubts = _interruptions(history, found, archive.damaged) + states.gaps(cells, due, cases)
        doubts[:0] = states.lost_gpu(history, rows.values())
        report = history.reports.get(last.header.id)
        if report and report.doubt and not doubts:
            doubts.append(report.doubt)
    if job:
        doubts.insert(0, why_unfinished(job))
    built = not job or job.status is not JobStatus.UNBUILT
    verdict = states.verdict(cells, doubts, built=built, fuzz_found=history.new_fuzz_findings > 0)
    if states.is_retired(history, job, rows.values()):
        verdict, doubts = StackVerdict.RETIRED, ["its environment now runs only on other hardware"]
    return StackStatus(history, cells, verdict, doubts, narrow, job, steps, found)


def why_unfinished(report: JobReport) -> str:
    words = {
        JobStatus.UNBUILT: "the environment did not build",
        JobStatus.STOPPED: "the nightly job was stopped",
    }
    return words.get(report.status, "the nightly job has not finished")


def _interruptions(
    history: StackHistory, found: Sequence[Event], damaged: Sequence[DamagedFile]
) -> list[str]:
    last = history.runs[-1]
    doubts = [] if last.finished else ["the last run was cut short"]
    if any(
        each.header
        and each.header.stack_id == history.id
        and parse_time(each.header.started) > last.when
        for each in damaged
    ):
        doubts.append("a newer run's file is damaged")
    latest = [each.kind for each in found if each.at == len(history.runs) - 1]
    if lost := latest.count(EventKind.LOST):
        doubts.append(f"{text.counted(lost, 'cell')} no longer ran, or went unchecked")
    return doubts


def _rank(status: StackStatus) -> tuple[object, ...]:
    stack = status.stack
    if stack is None:
        return (2, names.natural(status.name), status.hardware)
    versions = names.natural(main_versions(stack))
    return (int(bool(stack.gpu)), versions, status.name, status.hardware)
