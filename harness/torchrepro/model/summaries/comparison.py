"""What changed between two runs."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum

from torchrepro.model import text
from torchrepro.model.advisories import weighing
from torchrepro.model.advisories.records import Advisories
from torchrepro.model.cells import modes, signatures
from torchrepro.model.cells.cell_ids import CellId
from torchrepro.model.cells.records import Cell, Header, Run, by_id
from torchrepro.model.changes import time_changes, transitions
from torchrepro.model.changes.moves import Move
from torchrepro.model.changes.paired_times import PairedTimes
from torchrepro.model.changes.time_changes import Clock, Reading, StepTime
from torchrepro.model.changes.transitions import Behaviour, Presumed, Transition
from torchrepro.shared.codec import encode
from torchrepro.shared.messages.outcomes import Outcome

# These have one sample each, so a change must pass both a ratio and a difference.
_FIRST_STEP = (3.0, 0.5)
_MEMORY = {"cuda": (1.2, 16 << 20), "cpu": (2.0, 128 << 20)}


class ChangeKind(Enum):
    """In the order in which they are shown."""

    NEW_FAILURE = "new_failures"
    CHANGED = "changed_signatures"
    REJUDGED = "judged_differently"
    UNDECIDED = "undecided"
    FIXED = "fixes"
    LOST = "lost_coverage"
    BACKEND = "backend_changes"
    SLOWER = "slower"
    FASTER = "faster"
    FIRST_STEP = "first_step_changes"
    MEMORY = "memory_changes"
    ADDED = "new_coverage"


_KINDS = {
    Transition.BROKE: ChangeKind.NEW_FAILURE,
    Transition.FIRST_FAILURE: ChangeKind.NEW_FAILURE,
    Transition.CHANGED: ChangeKind.CHANGED,
    Transition.REJUDGED: ChangeKind.REJUDGED,
    Transition.UNDECIDED: ChangeKind.UNDECIDED,
    Transition.FIXED: ChangeKind.FIXED,
    Transition.LOST: ChangeKind.LOST,
    Transition.UNCHECKED: ChangeKind.LOST,
    Transition.ADDED: ChangeKind.ADDED,
}


@dataclass(frozen=True)
class Change:
    kind: ChangeKind
    case: str
    variant: str
    mode: str
    old: str
    new: str
    ratio: float | None = None
    remark: str | None = None
    moved: tuple[Clock, ...] = ()
    """For a step time, the clocks that moved. The figures above are by the first."""
    kernel: str | None = None
    interval: tuple[float, float] | None = None

    @property
    def label(self) -> str:
        return CellId(self.case, self.variant, self.mode).label


@dataclass(frozen=True)
class RunComparison:
    old: Header
    new: Header
    changes: tuple[Change, ...]
    move: Move
    remarks: tuple[str, ...]
    paired: Mapping[CellId, PairedTimes] = field(default_factory=dict)
    """The cells that the two stacks timed in turn."""

    @property
    def stack(self) -> Mapping[str, tuple[str | None, str | None]]:
        """The parts of the stack that differ."""
        old, new = encode(self.old.stack), encode(self.new.stack)
        return {name: (old[name], new[name]) for name in old if old[name] != new[name]}

    def of(self, kind: ChangeKind) -> list[Change]:
        return [change for change in self.changes if change.kind is kind]

    def failing_on_slower(self) -> RunComparison:
        return replace(self, move=replace(self.move, slower_fails=True))


def compare(
    old: Run,
    new: Run,
    paired: Mapping[CellId, PairedTimes | str] | None = None,
    advisories: Advisories | None = None,
) -> RunComparison:
    """`paired` has the cells that were to be timed in turn: their times, or why there are none.

    `advisories` stand in for the old run where it lacks a cell that has a known failure.
    """
    before, after = by_id(old.cells), by_id(new.cells)
    changes: list[Change] = []
    found = Counter[Transition]()
    both = []
    judges = old.header.judge, new.header.judge
    presumed = weighing.Presumptions(advisories or Advisories())
    for cell in sorted(before.keys() | after.keys()):
        a, b = before.get(cell), after.get(cell)
        was = Behaviour.of(a, judges[0]) if a else presumed.of(cell, old.header.stack)
        transition = transitions.between(was, Behaviour.of(b, judges[1]) if b else None)
        found[transition] += 1
        if kind := _KINDS.get(transition):
            remark = _remark(kind, was if isinstance(was, Presumed) else a, b)
            changes.append(Change(kind, *cell, _state(a), _state(b), remark=remark))
        if a and b and a.backend and b.backend and a.backend != b.backend:
            changes.append(
                Change(ChangeKind.BACKEND, *cell, "+".join(a.backend), "+".join(b.backend))
            )
        if a and b and a.outcome.ran and b.outcome.ran:
            both.append((a, b))
    remarks = [
        f"the {side} run was cut short"
        for side, run in (("old", old), ("new", new))
        if not run.finished
    ]
    if old.header.seed != new.header.seed:
        remarks.append(f"the seeds differ: {old.header.seed} and {new.header.seed}")
    if old.header.judge != new.header.judge:
        remarks.append(transitions.judges_remark(*judges))
    timings = _Timings(both, old.header, new.header, paired or {})
    changes = sorted(changes + timings.changes, key=lambda each: list(ChangeKind).index(each.kind))
    still_failing = sum(a.outcome.failed and b.outcome.failed for a, b in both)
    slower = sum(each.kind is ChangeKind.SLOWER for each in changes)
    return RunComparison(
        old.header,
        new.header,
        tuple(changes),
        Move(found, len(both), still_failing, bool(new.finished), slower, timings.untimed),
        (*remarks, *timings.remarks),
        paired={cell: each for cell, each in (paired or {}).items() if not isinstance(each, str)},
    )


def _state(cell: Cell | None) -> str:
    if cell is None:
        return "not run"
    if cell.outcome is Outcome.PASS:
        return "pass" if cell.checked else "pass, unchecked"
    why = cell.signature or (cell.message or "").partition("\n")[0]
    return signatures.headline(cell.outcome.value, why)


def _remark(kind: ChangeKind, old: Cell | Presumed | None, new: Cell | None) -> str | None:
    if new and new.outcome.failed and not new.is_new_failure:
        if isinstance(old, Presumed):
            return f"known, and by its advisory {old.value} on the old stack"
        if old is None:
            return "known; run it on the old stack to learn whether it is new"
    if isinstance(old, Cell) and new and old.source_hash != new.source_hash:
        return "the case changed too"
    if kind is ChangeKind.NEW_FAILURE and new and not new.is_new_failure:
        return "a known failure of the new stack"
    return None


class _Timings:
    """The changes in time and memory among the cells that ran on both sides."""

    def __init__(
        self,
        both: Sequence[tuple[Cell, Cell]],
        old: Header,
        new: Header,
        paired: Mapping[CellId, PairedTimes | str],
    ) -> None:
        self._paired = paired
        self.changes: list[Change] = []
        self.remarks: list[str] = []
        self.left_out = Counter[str]()
        self._stacks = old.stack, new.stack
        timed = [(a, b) for a, b in both if {a.outcome, b.outcome} <= {Outcome.PASS, Outcome.SLOW}]
        for device in modes.DEVICES:
            self._compare(device, [(a, b) for a, b in timed if a.device == device])
        # A plain script is never timed. It is no gap, unless nothing else was timed either.
        never_timed = sum(not (a.timing or b.timing or a.id in paired) for a, b in timed)
        self.untimed = self.left_out.total() - (never_timed if never_timed < len(timed) else 0)
        self.remarks += [
            f"timings of {text.counted(count, 'cell')} are not compared: {reason}"
            for reason, count in self.left_out.items()
        ]
        doubts = sum(not isinstance(each, str) and each.may_be_slower for each in paired.values())
        if doubts:
            self.untimed += doubts
            cells = text.counted(doubts, "cell")
            self.remarks.append(f"a slowdown of {cells} was neither found nor ruled out")

    def _compare(self, device: str, pairs: Sequence[tuple[Cell, Cell]]) -> None:
        times: dict[Clock, dict[CellId, tuple[StepTime, StepTime]]] = {each: {} for each in Clock}
        readings: dict[CellId, list[Reading]] = defaultdict(list)
        for old, new in pairs:
            before, after = map(time_changes.conditions, (old, new), self._stacks)
            reasons = [reason for reason in before if before[reason] != after[reason]]
            if not reasons:
                self.changes += _single_measures(old, new)
            paired = self._paired.get(new.id)
            if isinstance(paired, PairedTimes):
                readings[new.id] += paired.readings
                continue
            reasons += [paired] if paired else []
            for clock in Clock:
                a, b = time_changes.step_time(old, clock), time_changes.step_time(new, clock)
                if not (reasons or isinstance(a, str) or isinstance(b, str)):
                    times[clock][new.id] = a, b
                elif clock is Clock.WALL:
                    why = next(each for each in (paired, a, b, *reasons) if isinstance(each, str))
                    self.left_out[why] += 1
        for clock, found in times.items():
            threshold = time_changes.noise_threshold(clock, found.values())
            if threshold > time_changes.SMALLEST_RATIO[clock]:
                what = f"{device} timings" if clock is Clock.WALL else "kernel times"
                self.remarks.append(
                    f"{what} scatter between these runs, so only {threshold:.2f}x counts"
                )
            for cell, (a, b) in found.items():
                readings[cell].append(time_changes.reading(clock, a, b, threshold))
        self.changes += filter(None, (_time_change(a, b, readings[b.id]) for a, b in pairs))
        timings = [(a.timing, b.timing) for a, b in pairs if a.timing and b.timing]
        if lone := sum((a.device_s is None) != (b.device_s is None) for a, b in timings):
            self.remarks.append(
                f"only one run has kernel times for {text.counted(lone, 'cell')}, "
                "and the profiler that takes them can add to a short step's wall time"
            )


def _time_change(old: Cell, new: Cell, readings: Sequence[Reading]) -> Change | None:
    first = time_changes.leading(readings)
    if first is None:
        return None
    moved = (first.clock, *(each.clock for each in readings if each.moved and each is not first))
    kernel = time_changes.moved_kernel(old.timing, new.timing) if Clock.KERNELS in moved else None
    return Change(
        ChangeKind.SLOWER if first.ratio > 1 else ChangeKind.FASTER,
        *new.id,
        text.seconds(first.old),
        text.seconds(first.new),
        first.ratio,
        time_changes.explanation(readings, kernel),
        moved,
        kernel,
        first.interval,
    )


def _single_measures(old: Cell, new: Cell) -> Iterator[Change]:
    a, b = old.timing, new.timing
    if a is None or b is None or a.disturbed or b.disturbed:
        return
    for kind, measure, (times, more), show in (
        (ChangeKind.FIRST_STEP, time_changes.first_step_s, _FIRST_STEP, text.seconds),
        (ChangeKind.MEMORY, time_changes.peak_bytes, _MEMORY[new.device], text.size),
    ):
        before, after = measure(old), measure(new)
        if before is not None and after is not None:
            low, high = sorted((before, after))
            if high > times * low and high - low > more:
                ratio = after / before if before else None
                yield Change(kind, *new.id, show(before), show(after), ratio)
