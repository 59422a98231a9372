"""How much of a program's work was judged, and which of the rest is a gap."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torchrepro.model.programs.watched_runs import Process
from torchrepro.shared.calls.kernels import Basis, Evidence, Provenance
from torchrepro.shared.calls.reasons import Reason, Unchecked
from torchrepro.shared.logs import check_log, watch_log
from torchrepro.shared.logs.check_log import COMPILED, NewCall
from torchrepro.shared.logs.watch_log import CallSite


@dataclass(frozen=True)
class UncheckedCalls:
    operator: str
    why: Unchecked
    place: CallSite | None = None
    """Of the first."""
    calls: int = 0
    """0 for a part of the program whose calls were not even seen."""
    is_accepted: bool = False


@dataclass(frozen=True)
class WaivedRuns:
    operator: str
    waiver: str
    reason: str
    runs: int


@dataclass(frozen=True)
class CheckedKernel:
    """A custom kernel at one line."""

    operator: str
    place: CallSite
    provenance: Provenance
    evidence: Evidence
    """The weakest, of all its calls and both passes."""
    is_faulty: bool = False


@dataclass(frozen=True)
class Coverage:
    calls: int = 0
    checked: int = 0
    floating: int = 0
    floating_checked: int = 0
    unchecked: tuple[UncheckedCalls, ...] = ()
    waived: tuple[WaivedRuns, ...] = ()

    @property
    def gaps(self) -> list[UncheckedCalls]:
        """Those that count."""
        return [e for e in self.unchecked if e.why.reason.is_gap and not e.is_accepted]


def of(processes: Sequence[Process]) -> Coverage:
    calls: dict[str, NewCall] = {}
    answers: dict[str, list[Unchecked | None]] = {}
    waived: Counter[tuple[str, Reason]] = Counter()
    for process in processes:
        own = {each.number: each for each in process.all(NewCall)}
        calls = {each.identity: each for each in own.values()} | calls
        waived.update((own[e.number].operator, e.reason) for e in process.all(check_log.Waived))
        for each in process.all(check_log.Judged):
            answers.setdefault(own[each.number].identity, []).append(each.unchecked)
    left = {key: why for key in calls if (why := _settled(answers.get(key, [])))}
    floating = {key for key, each in calls.items() if _is_floating(each)}
    rows = [UncheckedCalls(calls[k].operator, why, calls[k].place, 1) for k, why in left.items()]
    for process in processes:
        rows += [UncheckedCalls(e.what, e.why, e.place) for e in process.all(watch_log.Unseen)]
    return Coverage(
        len(calls),
        len(calls) - len(left),
        len(floating),
        len(floating - left.keys()),
        grouped(rows),
        tuple(WaivedRuns(name, e.key, e.value, n) for (name, e), n in waived.most_common()),
    )


def kernels(processes: Sequence[Process]) -> tuple[CheckedKernel, ...]:
    found: dict[tuple[str, str], CheckedKernel] = {}
    for process in processes:
        calls = {each.number: each for each in process.all(NewCall)}
        faulty = {each.number for each in process.all(check_log.Found)}
        for each in process.all(check_log.KernelShown):
            if each.evidence is None:
                continue
            call = calls[each.number]
            own = CheckedKernel(call.operator, call.place, each.provenance, each.evidence)
            first = found.get(key := (call.operator, call.place.line), own)
            weakest = min(first.evidence, own.evidence, key=lambda e: list(Basis).index(e.basis))
            is_faulty = first.is_faulty or each.number in faulty
            found[key] = replace(first, evidence=weakest, is_faulty=is_faulty)
    return tuple(found.values())


def _settled(answers: Sequence[Unchecked | None]) -> Unchecked | None:
    """Why a call is unchecked, from the answers on its runs. A right run does not undo a wrong."""
    reasons = [each for each in answers if each]
    if wrong := next((e for e in reasons if e.reason is Reason.UNCONFIRMED), None):
        return wrong
    if len(reasons) < len(answers):
        return None
    return max(reasons, key=lambda e: e.reason.is_gap, default=Unchecked(Reason.UNFINISHED))


def grouped(rows: Sequence[UncheckedCalls]) -> tuple[UncheckedCalls, ...]:
    groups: dict[tuple[str, Unchecked], UncheckedCalls] = {}
    for each in rows:
        first = groups.get((each.operator, each.why), replace(each, calls=0))
        groups[each.operator, each.why] = replace(first, calls=first.calls + each.calls)
    return tuple(sorted(groups.values(), key=lambda e: (not e.why.reason.is_gap, -e.calls)))


def _is_floating(entry: NewCall) -> bool:
    if entry.call is None or entry.operator == COMPILED or not entry.call.tensors:
        return True
    return any(each.is_float for each in entry.call.tensors.values())
