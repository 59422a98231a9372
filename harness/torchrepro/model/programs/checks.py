"""What checking one program on one stack has found, from the logs of its processes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torchrepro.model.advisories.recognising import Known
from torchrepro.model.errors import Exit
from torchrepro.model.programs.watched_runs import Ending, Process
from torchrepro.shared.calls.description import Call
from torchrepro.shared.calls.judgements import Investigation, Judgement
from torchrepro.shared.calls.reasons import Reason, Unchecked
from torchrepro.shared.logs import check_log, watch_log
from torchrepro.shared.logs.check_log import COMPILED, Cause, Level, NewCall, NonFinite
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
    known: Known | None = None

    @property
    def subject(self) -> str:
        """The name that two releases share, though they make it of other operators."""
        return self.place.within or self.operator


@dataclass(frozen=True)
class UncheckedCalls:
    operator: str
    reason: str
    calls: int = 0
    """0 for a part of the program whose calls were not even seen."""


@dataclass(frozen=True)
class WaivedRuns:
    operator: str
    waiver: str
    reason: str
    runs: int


@dataclass(frozen=True)
class Coverage:
    calls: int = 0
    checked: int = 0
    floating: int = 0
    floating_checked: int = 0
    unchecked: tuple[UncheckedCalls, ...] = ()
    waived: tuple[WaivedRuns, ...] = ()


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
    coverage: Coverage = Coverage()
    steps: int = 0
    watched_steps: int = 0
    processes: int = 0
    warnings: tuple[Warned, ...] = ()
    trouble: str | None = None
    """What went wrong in the checking itself."""
    met: tuple[check_log.Met, ...] = ()
    reached: tuple[Reached, ...] = ()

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
        if not self.coverage.checked:
            return (
                "none of its calls could be checked"
                if self.coverage.calls
                else "it called no operator"
            )
        cause = self.non_finite and self.non_finite.origin.cause
        if self.non_finite and cause in (Cause.UNKNOWN, Cause.UNJUDGED):
            return f"{self.non_finite.what} became {self.non_finite.value}, and the cause is open"
        return None

    @property
    def status(self) -> Exit:
        if self.ending.interrupted:
            return Exit.INTERRUPTED
        if self.findings:
            return Exit.FAILED
        return Exit.UNKNOWN if self.doubt else Exit.OK


def gather(program: str, processes: Sequence[Process], ending: Ending) -> Checked:
    calls = [each for process in processes for each in process.all(NewCall)]
    met = tuple(each for process in processes for each in process.all(check_log.Met))
    described = [*(each.call for each in calls if each.call), *(each.call for each in met)]
    non_finite = [each for process in processes for each in process.all(NonFinite)]
    ends = [each.ended for each in processes if each.ended]
    return Checked(
        program,
        _stack(processes),
        tuple(sorted({each.device for each in described})),
        ending,
        _merged([each for process in processes for each in _findings(process, ending.status)]),
        min(non_finite, key=lambda e: (e.origin.cause is Cause.UNKNOWN, e.step), default=None),
        _coverage(processes),
        max((each.steps for each in ends), default=0),
        max((each.watched_steps for each in ends), default=0),
        sum(bool(each.all(NewCall)) for each in processes),
        tuple(dict.fromkeys(each for process in processes for each in process.all(Warned))),
        next((each for process in processes for each in _troubles(process, ending.status)), None),
        met,
    )


def _stack(processes: Sequence[Process]) -> Stack | None:
    version = next((each.torch for each in processes if each.torch), None)
    used = [each for process in processes for each in process.all(check_log.UsedGpu)]
    if version is None or not used:
        return Stack(version) if version else None
    return Stack(version, cudnn=used[0].cudnn, gpu=used[0].name)


def _findings(process: Process, status: int) -> Iterator[Finding]:
    calls = {each.number: each for each in process.all(NewCall)}
    later = {each.number: each for each in process.all(check_log.Investigated)}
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
        merged[each.operator, each.place.line] = replace(best, ranks=ranks)
    return tuple(merged.values())


def _coverage(processes: Sequence[Process]) -> Coverage:
    calls: dict[str, NewCall] = {}
    reasons: dict[str, Unchecked | None] = {}
    waived: Counter[tuple[str, Reason]] = Counter()
    for process in processes:
        own = {each.number: each for each in process.all(NewCall)}
        calls.update({each.identity: each for each in own.values()})
        waived.update((own[e.number].operator, e.reason) for e in process.all(check_log.Waived))
        for each in process.all(check_log.Judged):
            identity = own[each.number].identity
            if identity not in reasons or each.unchecked is None:
                reasons[identity] = each.unchecked
    unfinished = Unchecked(Reason.UNFINISHED)
    left = {key: why.words for key in calls if (why := reasons.get(key, unfinished))}
    counts = Counter((calls[key].operator, why) for key, why in left.items())
    unseen = dict.fromkeys(each for process in processes for each in process.all(watch_log.Unseen))
    floating = {key for key, each in calls.items() if _is_floating(each)}
    return Coverage(
        len(calls),
        len(calls) - len(left),
        len(floating),
        len(floating - left.keys()),
        (
            *(UncheckedCalls(*pair, count) for pair, count in counts.most_common()),
            *(UncheckedCalls(each.what, each.why.words) for each in unseen),
        ),
        tuple(WaivedRuns(name, e.key, e.value, n) for (name, e), n in waived.most_common()),
    )


def _is_floating(entry: NewCall) -> bool:
    if entry.call is None or entry.operator == COMPILED or not entry.call.tensors:
        return True
    return any(each.is_float for each in entry.call.tensors.values())


def _troubles(process: Process, status: int) -> Iterator[str]:
    for each in process.all(watch_log.WatchFailed):
        yield f"the checking itself failed: {each.message.strip().splitlines()[-1]}"
    if process.is_cut_short:
        yield "the temporary folder filled up, so later calls were not noted"
    death = process.crash(status)
    calls = {each.number: each for each in process.all(NewCall)}
    for entry in _in_flight(process, calls, Activity.CHECKING) if death else ():
        yield f"a process was {death} while {entry.operator} at {entry.place.line} was checked"
    if death and not process.is_main and not process.in_flight:
        yield f"a child process was {death}"
