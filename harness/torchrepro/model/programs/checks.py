"""What checking one program on one stack has found, from the logs of its processes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torchrepro.model.advisories.recognising import Known
from torchrepro.model.errors import Exit
from torchrepro.model.programs import coverage
from torchrepro.model.programs.coverage import CheckedKernel, Coverage
from torchrepro.model.programs.watched_runs import Ending, Process
from torchrepro.shared.calls.description import Call
from torchrepro.shared.calls.judgements import Investigation, Judgement
from torchrepro.shared.logs import check_log, watch_log
from torchrepro.shared.logs.check_log import Cause, KernelShown, Level, NewCall, NonFinite, Reach
from torchrepro.shared.logs.lockstep_log import Warned
from torchrepro.shared.logs.watch_log import Activity, CallSite
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.messages.stacks import Stack


@dataclass(frozen=True)
class Finding:
    operator: str
    place: CallSite
    judgement: Judgement
    level: Level = Level.OPERATOR
    step: int | None = None
    call: Call | None = None
    function: Call | None = None
    """The public function that made the call."""
    investigation: Investigation | None = None
    values_file: str | None = None
    ranks: tuple[int, ...] = ()
    case: str | None = None
    case_fails: bool | None = None
    """Whether the case failed in a new interpreter, if it was run."""
    case_error: str | None = None
    """Why its case could not be written."""
    known: Known | None = None
    reach: Reach = Reach.UNKNOWN
    kernel: KernelShown | None = None
    fails_interpreted: bool | None = None
    """Whether its case failed in Triton's interpreter too, if it ran there."""

    @property
    def detail(self) -> str | None:
        """It may be posted, so it holds no element's value."""
        return self.judgement.extent or self.judgement.detail or self.judgement.error

    @property
    def subject(self) -> str:
        """The name that two releases share, though they make it of other operators."""
        return self.place.within or self.operator


@dataclass(frozen=True)
class Reached:
    known: Known
    place: CallSite


@dataclass(frozen=True)
class Checked:
    program: str
    stack: Stack | None = None
    """None if the program never imported torch."""
    devices: tuple[str, ...] = ()
    ending: Ending = field(default_factory=Ending)
    findings: tuple[Finding, ...] = ()
    non_finite: NonFinite | None = None
    coverage: Coverage = field(default_factory=Coverage)
    steps: int = 0
    watched_steps: int = 0
    processes: int = 0
    warnings: tuple[Warned, ...] = ()
    trouble: str | None = None
    """What went wrong in the checking itself."""
    met: tuple[check_log.Met, ...] = ()
    reached: tuple[Reached, ...] = ()
    harmless: tuple[Finding, ...] = ()
    accepted: tuple[Finding, ...] = ()
    other_python: str | None = None
    """The interpreter that the command picked in place of the one that it was given."""
    kernels: tuple[CheckedKernel, ...] = ()

    @property
    def faults(self) -> tuple[Finding, ...]:
        """With those that do not count."""
        return (*self.findings, *self.harmless, *self.accepted)

    @property
    def may_have_compiled(self) -> bool:
        """Work that went unseen may have been compiled too."""
        is_unseen = any(not each.calls for each in self.coverage.unchecked)
        return is_unseen or any(each.call.compiled for each in self.met)

    @property
    def doubt(self) -> str | None:
        """Why finding nothing would not show that the stack is right for the program."""
        if self.trouble:
            return self.trouble
        if not self.ending.is_clean:
            return f"it {self.ending.words}"
        return self.gap

    @property
    def gap(self) -> str | None:
        if self.stack is None:
            return "it never imported torch"
        if gaps := self.coverage.gaps:
            where = f" at {gaps[0].place.line}" if gaps[0].place else ""
            more = f", with {len(gaps) - 1} more" if gaps[1:] else ""
            return f"{gaps[0].operator}{where} went unchecked{more}"
        if not self.coverage.checked:
            return (
                "none of its calls could be checked"
                if self.coverage.calls
                else "it called no operator"
            )
        found = self.non_finite
        is_open = found and found.origin.cause in (Cause.UNKNOWN, Cause.UNJUDGED)
        if found and is_open and not (found.is_failure or found.is_recovered):
            return f"{found.what.value} became {found.value}, and the cause is open"
        return None

    @property
    def status(self) -> Exit:
        if self.ending.interrupted:
            return Exit.INTERRUPTED
        if self.findings or (self.non_finite and self.non_finite.is_failure):
            return Exit.FAILED
        return Exit.UNKNOWN if self.doubt else Exit.OK


def gather(program: str, processes: Sequence[Process], ending: Ending) -> Checked:
    calls = [each for process in processes for each in process.all(NewCall)]
    met = tuple(each for process in processes for each in process.all(check_log.Met))
    described = [*(each.call for each in calls if each.call), *(each.call for each in met)]
    faults = _merged([each for process in processes for each in _findings(process, ending.status)])
    ends = [each.ended for each in processes if each.ended]
    return Checked(
        program,
        _stack(processes),
        tuple(sorted({each.device for each in described})),
        ending,
        tuple(each for each in faults if not each.reach.is_harmless),
        _first_non_finite(processes),
        coverage.of(processes),
        max((each.steps for each in ends), default=0),
        max((each.watched_steps for each in ends), default=0),
        sum(bool(each.all(NewCall)) for each in processes),
        tuple(dict.fromkeys(each for process in processes for each in process.all(Warned))),
        next((each for process in processes for each in _troubles(process, ending.status)), None),
        met,
        harmless=tuple(each for each in faults if each.reach.is_harmless),
        kernels=coverage.kernels(processes),
    )


def _first_non_finite(processes: Sequence[Process]) -> NonFinite | None:
    """Ranks pass theirs to each other, so the first to know a cause has made it."""
    latest = {(p.pid, e.what, e.step): e for p in processes for e in p.all(NonFinite)}.values()
    return min(
        latest,
        key=lambda e: (not e.is_failure, e.origin.cause is Cause.UNKNOWN, e.step),
        default=None,
    )


def working_torches(processes: Sequence[Process]) -> list[watch_log.TorchLoaded]:
    """A launcher may import a torch that does none of the work, and a fork imports none."""
    loaded = [each for each in processes if each.all(watch_log.TorchLoaded)]
    working = [each for each in loaded if each.all(NewCall)] or loaded
    return [each for process in working for each in process.all(watch_log.TorchLoaded)]


def _stack(processes: Sequence[Process]) -> Stack | None:
    version = next((each.version for each in working_torches(processes)), None)
    used = [each for process in processes for each in process.all(check_log.UsedGpu)]
    if version is None or not used:
        return Stack(version) if version else None
    return Stack(version, cudnn=used[0].cudnn, gpu=used[0].name)


def _findings(process: Process, status: int) -> Iterator[Finding]:
    calls = {each.number: each for each in process.all(NewCall)}
    later = {each.number: each for each in process.all(check_log.Investigated)}
    reaches = {(each.operator, each.line): each.reach for each in process.all(check_log.Traced)}
    kernels = {each.number: each for each in process.all(KernelShown)}
    ranks = () if process.rank is None else (process.rank,)
    for each in process.all(check_log.Found):
        entry, looked = calls[each.number], later.get(each.number)
        finding = Finding(
            entry.operator,
            each.place,
            each.judgement,
            entry.level,
            each.step,
            each.call,
            each.function,
            kernel=kernels.get(each.number),
            reach=reaches.get((entry.operator, each.place.line), Reach.UNKNOWN),
        )
        if looked:
            finding = replace(
                finding,
                operator=looked.operator or entry.operator,
                place=looked.place or each.place,
                investigation=looked.investigation,
                values_file=looked.values_file,
            )
        yield replace(finding, ranks=ranks)
    if death := process.crash(status):
        judgement = Judgement(Outcome.CRASH, detail=f"the process was {death}")
        for entry in _in_flight(process, calls, Activity.RUNNING):
            alone = Investigation(entry.call, judgement, reproduces=True) if entry.call else None
            found = Finding(entry.operator, entry.place, judgement, entry.level, call=entry.call)
            yield replace(found, investigation=alone, ranks=ranks)


def _in_flight(process: Process, calls: Mapping[int, NewCall], activity: Activity) -> list[NewCall]:
    return [calls[n] for own, n in process.in_flight if own is activity and n in calls]


def _merged(findings: Sequence[Finding]) -> tuple[Finding, ...]:
    """Ranks repeat each other, and a function's gradient is wrong if one of its operators is."""
    parts = {(e.place.line, e.place.within) for e in findings if e.level is Level.OPERATOR}
    merged: dict[tuple[str, str], Finding] = {}
    for each in findings:
        if each.level is Level.WHOLE and (each.place.line, each.subject) in parts:
            continue
        first = merged.setdefault((each.operator, each.place.line), each)
        best = each if each.investigation and not first.investigation else first
        ranks = tuple(sorted({*first.ranks, *each.ranks}))
        reach = min(first.reach, each.reach, key=list(Reach).index)
        merged[each.operator, each.place.line] = replace(best, ranks=ranks, reach=reach)
    return tuple(merged.values())


def _troubles(process: Process, status: int) -> Iterator[str]:
    for each in process.all(watch_log.WatchFailed):
        yield f"the checking itself failed: {each.message.strip().splitlines()[-1]}"
    if process.is_cut_short:
        yield "the temporary folder filled up, so later calls were not noted"
    death = process.crash(status)
    calls = {each.number: each for each in process.all(NewCall)}
    for entry in _in_flight(process, calls, Activity.CHECKING) if death else ():
        yield f"a process was {death} while {entry.operator} at {entry.place.line} was checked"
