"""What changed between two runs."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

from torchrepro.model import signatures, text
from torchrepro.model.cell_ids import CellId
from torchrepro.model.errors import Exit
from torchrepro.model.records import Cell, Header, Run
from torchrepro.protocol import Outcome, Stack, Timing

SMALLEST_CHANGE = 1.15
_FEWEST_SAMPLES = 3
_FEWEST_CELLS_FOR_DRIFT = 8
_DRIFT_SIGMAS = 4
# One sample each, so only a large change counts: a ratio, and a difference.
_FIRST_STEP = (3.0, 0.5)
_MEMORY = {"cuda": (1.2, 16 << 20), "cpu": (2.0, 128 << 20)}


class Kind(Enum):
    """In the order in which they are shown."""

    NEW_FAILURE = "new_failures"
    CHANGED = "changed_signatures"
    FIXED = "fixes"
    LOST = "lost_coverage"
    BACKEND = "backend_changes"
    SLOWER = "slower"
    FASTER = "faster"
    FIRST_STEP = "first_step_changes"
    MEMORY = "memory_changes"
    ADDED = "new_coverage"


@dataclass(frozen=True)
class Change:
    kind: Kind
    case: str
    variant: str
    mode: str
    old: str
    new: str
    ratio: float | None = None
    remark: str | None = None

    @property
    def label(self) -> str:
        return CellId(self.case, self.variant, self.mode).label


@dataclass(frozen=True)
class Comparison:
    old: Header
    new: Header
    stack: Mapping[str, tuple[str | None, str | None]]
    """The parts of the stack that differ."""
    changes: tuple[Change, ...]
    compared: int
    """Cells that ran on both sides."""
    still_failing: int
    remarks: tuple[str, ...]

    def of(self, kind: Kind) -> list[Change]:
        return [change for change in self.changes if change.kind is kind]

    def status(self, *, slower_fails: bool = False) -> Exit:
        bad = {Kind.NEW_FAILURE, Kind.CHANGED, Kind.LOST} | (
            {Kind.SLOWER} if slower_fails else set()
        )
        if any(change.kind in bad for change in self.changes):
            return Exit.FAILED
        return Exit.OK if self.compared else Exit.UNKNOWN


def compare(old: Run, new: Run) -> Comparison:
    before, after = ({cell.id: cell for cell in run.cells} for run in (old, new))
    keys = sorted(before.keys() | after.keys())
    changes = [each for key in keys for each in _verdicts(before.get(key), after.get(key))]
    both = [(before[key], after[key]) for key in keys if key in before and key in after]
    both = [(a, b) for a, b in both if a.outcome.ran and b.outcome.ran]
    remarks = [
        f"the {side} run was cut short"
        for side, run in (("old", old), ("new", new))
        if not run.finished
    ]
    if old.header.seed != new.header.seed:
        remarks.append(f"the seeds differ: {old.header.seed} and {new.header.seed}")
    timed, reasons = [], Counter[str]()
    for a, b in both:
        if {a.outcome, b.outcome} <= {Outcome.PASS, Outcome.SLOW}:
            reason = _why_not_timed(a, b, old.header.stack, new.header.stack)
            reasons.update([reason] if reason else [])
            timed += [] if reason else [(a, b)]
    for device in ("cpu", "cuda"):
        pairs = [(a, b) for a, b in timed if a.device == device]
        threshold = noise_threshold(
            [(a.timing, b.timing) for a, b in pairs if a.timing and b.timing]
        )
        if threshold > SMALLEST_CHANGE:
            remarks.append(
                f"{device} timings scatter between these runs, so only {threshold:.2f}x counts"
            )
        changes += [each for a, b in pairs for each in _measures(a, b, threshold)]
    few = sum(_too_few(a.timing, b.timing) for a, b in timed if a.timing and b.timing)
    reasons.update(
        {f"under {_FEWEST_SAMPLES} samples, so their noise is unknown": few} if few else {}
    )
    remarks += [
        f"timings of {text.counted(count, 'cell')} are not compared: {reason}"
        for reason, count in reasons.items()
    ]
    return Comparison(
        old.header,
        new.header,
        _stack_differences(old.header.stack, new.header.stack),
        tuple(sorted(changes, key=lambda change: list(Kind).index(change.kind))),
        len(both),
        sum(a.outcome.failed and b.outcome.failed for a, b in both),
        tuple(remarks),
    )


def time_change(old: Timing, new: Timing, threshold: float = SMALLEST_CHANGE) -> float | None:
    """The ratio of the medians, if it lies beyond the noise of both sets of samples."""
    if _too_few(old, new):
        return None
    fast, slow = sorted((old, new), key=lambda timing: timing.median_s)
    # Interference only ever adds time, so a real change moves the best sample too.
    moved = min(slow.median_s / fast.median_s, min(slow.samples_s) / min(fast.samples_s))
    apart = _quartiles(slow)[0] > _quartiles(fast)[2]
    return new.median_s / old.median_s if apart and moved > threshold else None


def noise_threshold(pairs: Sequence[tuple[Timing, Timing]]) -> float:
    """The smallest ratio that counts. Samples of one process cannot show how processes differ,
    but the scatter of all the cells' ratios does."""
    pairs = [pair for pair in pairs if not _too_few(*pair)]
    if len(pairs) < _FEWEST_CELLS_FOR_DRIFT:
        return SMALLEST_CHANGE
    # A few cells give a rough estimate, and one that is too low raises false alarms.
    sigma = max(
        _scatter([min(new.samples_s) / min(old.samples_s) for old, new in pairs]),
        _scatter([new.median_s / old.median_s for old, new in pairs]),
    )
    return max(SMALLEST_CHANGE, math.exp(min(_DRIFT_SIGMAS * sigma, math.log(2))))


def state(cell: Cell | None) -> str:
    if cell is None:
        return "not run"
    if cell.outcome is Outcome.PASS:
        return "pass" if cell.checked else "pass, unchecked"
    why = signatures.shown(cell.signature) or (cell.message or "").partition("\n")[0]
    return f"{cell.outcome.value}: {why}" if why else cell.outcome.value


def _verdicts(old: Cell | None, new: Cell | None) -> Iterator[Change]:
    cell = new or old
    assert cell is not None
    kind = _kind(old, new)
    edited = old and new and old.source_hash != new.source_hash
    if kind:
        remark = "the case changed too" if edited else None
        if kind is Kind.NEW_FAILURE and not cell.is_new_failure:
            remark = remark or "a known failure of the new stack"
        yield Change(kind, *cell.id, state(old), state(new), remark=remark)
    if old and new and old.backend and new.backend and old.backend != new.backend:
        yield Change(Kind.BACKEND, *cell.id, "+".join(old.backend), "+".join(new.backend))


def _kind(old: Cell | None, new: Cell | None) -> Kind | None:
    if old is None or not old.outcome.ran:
        if new is None or not new.outcome.ran:
            return None
        return Kind.NEW_FAILURE if new.is_new_failure else Kind.ADDED
    if new is None or not new.outcome.ran:
        return Kind.LOST
    if new.outcome.failed:
        if not old.outcome.failed:
            return Kind.NEW_FAILURE
        same = (old.outcome, old.signature) == (new.outcome, new.signature)
        return None if same else Kind.CHANGED
    if old.checked and not new.checked and old.outcome in (Outcome.PASS, Outcome.WRONG):
        return Kind.LOST
    return Kind.FIXED if old.outcome.failed else None


def _why_not_timed(old: Cell, new: Cell, before: Stack, after: Stack) -> str | None:
    hardware = [each.gpu if new.device == "cuda" else each.processor for each in (before, after)]
    if old.timing is None or new.timing is None:
        return "one run has none"
    if hardware[0] != hardware[1]:
        return f"the hardware differs ({hardware[0]}, then {hardware[1]})"
    if old.source_hash != new.source_hash:
        return "the case changed"
    if old.timing.disturbed or new.timing.disturbed:
        return "they had to wait for cores"
    return "the thread count differs" if old.threads != new.threads else None


def _measures(old: Cell, new: Cell, threshold: float) -> Iterator[Change]:
    a, b = old.timing, new.timing
    assert a and b
    if ratio := time_change(a, b, threshold):
        kind = Kind.SLOWER if ratio > 1 else Kind.FASTER
        yield Change(kind, *new.id, text.seconds(a.median_s), text.seconds(b.median_s), ratio)
    for kind, before, after, (times, more), show in (
        (Kind.FIRST_STEP, a.first_s, b.first_s, _FIRST_STEP, text.seconds),
        (Kind.MEMORY, a.peak_bytes, b.peak_bytes, _MEMORY[new.device], text.size),
    ):
        if before is not None and after is not None:
            low, high = sorted((before, after))
            if high > times * low and high - low > more:
                ratio = after / before if before else None
                yield Change(kind, *new.id, show(before), show(after), ratio)


def _scatter(ratios: Sequence[float]) -> float:
    """The standard deviation of their logarithms, as far as outliers leave it alone."""
    logs = [math.log(each) for each in ratios]
    middle = statistics.median(logs)
    return 1.4826 * statistics.median(abs(each - middle) for each in logs)


def _too_few(*timings: Timing) -> bool:
    return any(
        len(each.samples_s) < _FEWEST_SAMPLES or min(each.median_s, *each.samples_s) <= 0
        for each in timings
    )


def _quartiles(timing: Timing) -> list[float]:
    return statistics.quantiles(timing.samples_s, n=4)


def _stack_differences(old: Stack, new: Stack) -> dict[str, tuple[str | None, str | None]]:
    pairs = {
        f.name: (getattr(old, f.name), getattr(new, f.name)) for f in dataclasses.fields(Stack)
    }
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
