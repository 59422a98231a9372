"""What a bisect sees, and what it concludes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torchrepro.model import versions
from torchrepro.model.cells import signatures
from torchrepro.model.cells.cell_ids import CellId
from torchrepro.model.cells.records import Cell
from torchrepro.model.changes import time_changes, transitions
from torchrepro.model.changes.search import Likeness
from torchrepro.model.changes.time_changes import Clock
from torchrepro.model.changes.transitions import Transition
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.messages.stacks import Stack

WHOLE_COMMAND = "command"
"""The variant that stands for a command as a whole, beside those of its tests."""
_FLIPS = {Transition.BROKE: "break", Transition.FIXED: "fix", Transition.CHANGED: "change"}
_FIRST_STEP_GAP_S = 0.25
_ROUNDING_GAP = 1


@dataclass(frozen=True)
class VersionResult:
    """The tries of one cell on one version. With none, `problem` says why."""

    name: str
    stack: Stack | None = None
    cells: tuple[Cell, ...] = ()
    problem: str | None = None

    @property
    def failure(self) -> Cell | None:
        return next((cell for cell in self.cells if cell.outcome.failed), None)

    @property
    def cell(self) -> Cell | None:
        """The try that speaks for all: one failure outweighs any number of passes."""
        return self.failure or next((cell for cell in self.cells if cell.outcome.ran), None)

    @property
    def is_flaky(self) -> bool:
        return len({cell.outcome.failed for cell in self.cells if cell.outcome.ran}) > 1

    def joined(self, later: VersionResult) -> VersionResult:
        cells = self.cells + later.cells
        return VersionResult(self.name, later.stack or self.stack, cells, later.problem)

    def describe(self) -> str:
        cell = self.cell
        if cell is None:
            why = self.problem or (self.cells[0].message if self.cells else None) or "not run"
            return f"unknown: {' '.join(why.split())[:300]}"
        words = signatures.headline(cell.outcome.value, cell.signature)
        failed = sum(each.outcome.failed for each in self.cells)
        return words + (f" ({failed} of {len(self.cells)} tries)" if self.is_flaky else "")


@dataclass(frozen=True)
class FlipSide:
    name: str
    torch: str
    cudnn: str | None
    outcome: str
    signature: str | None
    message: str | None
    stack: Stack
    location: str | None = None
    """The user's line at which it failed."""


@dataclass(frozen=True)
class Flip:
    kind: str
    """One of "break", "fix", "change", "slowdown" and "speedup"."""
    before: FlipSide
    after: FlipSide
    untested: tuple[str, ...] = ()
    """Versions between the two that gave no answer. With any, the answer is a range."""
    confirmed: bool = False
    blame: str | None = None
    """"torch" or "cudnn", when both changed in this step and one could be singled out."""
    blame_reason: str | None = None
    before_ran_once: bool = False
    """It was confirmed by running only the later version again."""


@dataclass(frozen=True)
class Bisection:
    case: str
    variant: str
    mode: str
    source: str | None
    flips: tuple[Flip, ...]
    tried: tuple[tuple[str, ...], ...]
    """Each version that was tried, and what it did, oldest first."""
    untried: int
    flaky: bool = False
    why_not: str | None = None
    """Why there is no flip."""
    warning: str | None = None
    command: str | None = None
    """Set if a command was bisected. `variant` is then the test that was followed, if any was."""
    also_changed: tuple[str, ...] = ()
    """The command's other tests that differ between the oldest and the newest version."""
    unanswered: tuple[str, ...] = ()
    """The versions that were tried and gave no answer."""

    @property
    def id(self) -> CellId:
        return CellId(self.case, self.variant, self.mode)

    @property
    def title(self) -> str:
        return title(self.id, self.command)


def title(cell_id: CellId, command: str | None) -> str:
    if command is None:
        return cell_id.label
    return command if cell_id.variant == WHOLE_COMMAND else cell_id.variant


def flip_between(before: Cell, after: Cell) -> str | None:
    """The kind of flip. One bug's error can round to either of two neighbouring powers of ten."""
    if _distance(before, after) <= _ROUNDING_GAP:
        return None
    return _FLIPS.get(transitions.of_cells(before, after))


def answer(result: VersionResult, old: Cell, new: Cell) -> Likeness:
    """A version belongs to the end whose behaviour is nearer to its own.

    A failure that is neither end's is unknown, and so is a pass that could hide one.
    """
    seen = [cell for cell in result.cells if cell.outcome.failed] or result.cells
    seen = [cell for cell in seen if not hides(cell, old) and not hides(cell, new)]
    to_old, to_new = (
        min((_distance(cell, end) for cell in seen), default=math.inf) for end in (old, new)
    )
    if to_old == to_new:
        return Likeness.UNKNOWN
    return Likeness.OLD if to_old < to_new else Likeness.NEW


def order_warning(seen: Sequence[VersionResult]) -> str | None:
    return versions.order_warning([(each.name, each.stack) for each in seen if each.stack])


def _distance(one: Cell, other: Cell) -> float:
    if one.failure and other.failure:
        return transitions.size_gap(one.failure, other.failure)
    return 0 if one.outcome is other.outcome else math.inf


def hides(cell: Cell, end: Cell) -> bool:
    """Whether `cell` passes only because the values that are wrong at `end` went unchecked."""
    return end.outcome.failed and transitions.of_cells(end, cell) is Transition.UNCHECKED


def side(result: VersionResult) -> FlipSide:
    cell, stack = result.cell, result.stack
    assert cell and stack
    seen = (cell.outcome.value, cell.signature, cell.message)
    return FlipSide(result.name, stack.torch, stack.cudnn, *seen, stack, cell.location)


def slowdown(base: Cell, other: Cell) -> tuple[float, str] | None:
    """How many times slower `other` is, by the worst of its step, kernels and first step.

    A timeout counts as a first step of the time that it was given.
    """
    ratios = []
    old, new = _first_step_s(base), _first_step_s(other)
    if old and new and new - old > _FIRST_STEP_GAP_S:
        ratios.append((new / old, "first step"))
    for clock, (old, new) in _clock_times(base, other).items():
        if clock.resolves(old, new):
            ratios.append((new / old, "step" if clock is Clock.WALL else "work on the GPU"))
    return max(ratios, default=None)


def clocks(base: Cell, other: Cell, limit: float) -> str:
    """The end of a message, with both clocks' ratios and the kernel. It is empty on a CPU."""
    ratios = {clock: new / old for clock, (old, new) in _clock_times(base, other).items()}
    if Clock.KERNELS not in ratios:
        return ""
    words = [f"{clock.words} {ratio:,.2f}x" for clock, ratio in ratios.items()]
    kernel = time_changes.moved_kernel(base.timing, other.timing)
    if kernel and ratios[Clock.KERNELS] >= limit:
        words.append(f"most of all {kernel}")
    return f": {', '.join(words)}"


def _clock_times(*cells: Cell) -> dict[Clock, tuple[float, ...]]:
    timings = [cell.timing for cell in cells if cell.outcome is Outcome.PASS and cell.timing]
    times = {clock: tuple(filter(None, map(clock.median, timings))) for clock in Clock}
    return {clock: found for clock, found in times.items() if len(found) == len(cells)}


def _first_step_s(cell: Cell) -> float | None:
    if cell.outcome is Outcome.TIMEOUT:
        return cell.duration_s
    return cell.timing.first_s if cell.outcome is Outcome.PASS and cell.timing else None
