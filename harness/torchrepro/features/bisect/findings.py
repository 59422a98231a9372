"""What a bisect sees, and what it concludes. Pure."""

from __future__ import annotations

import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from torchrepro.model import signatures
from torchrepro.model.records import Cell
from torchrepro.model.search import Answer
from torchrepro.protocol import Outcome, Stack

_SIZE = re.compile(r" off by 1e-?\d+( or more)?")
_FIRST_STEP_GAP_S = 0.25


@dataclass(frozen=True)
class Sighting:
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

    def describe(self) -> str:
        cell = self.cell
        if cell is None:
            why = self.problem or (self.cells[0].message if self.cells else None) or "not run"
            return f"unknown: {' '.join(why.split())[:300]}"
        words = signatures.headline(cell.outcome.value, cell.signature)
        failed = sum(each.outcome.failed for each in self.cells)
        return words + (f" ({failed} of {len(self.cells)} tries)" if self.is_flaky else "")


@dataclass(frozen=True)
class Side:
    name: str
    torch: str
    cudnn: str | None
    outcome: str
    signature: str | None
    message: str | None
    stack: Stack


@dataclass(frozen=True)
class Flip:
    kind: str
    """One of "break", "fix", "change", "slowdown" and "speedup"."""
    before: Side
    after: Side
    untested: tuple[str, ...] = ()
    """Versions between the two that gave no answer. With any, the answer is a range."""
    confirmed: bool = False
    blame: str | None = None
    """"torch" or "cudnn", when both changed in this step and one could be singled out."""
    blame_reason: str | None = None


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


def same_behaviour(one: Cell, other: Cell) -> bool:
    """A wrong value may be wrong by another amount on another version, and still be one bug."""
    kinds = [(each.outcome, _SIZE.sub(" off", each.signature or "")) for each in (one, other)]
    return kinds[0] == kinds[1]


def answer(sighting: Sighting, old: Cell, new: Cell) -> Answer:
    """A failure that is neither end's is unknown, not bad."""
    seen = [cell for cell in sighting.cells if cell.outcome.failed] or sighting.cells
    for reply, end in ((Answer.OLD, old), (Answer.NEW, new)):
        if any(same_behaviour(cell, end) for cell in seen):
            return reply
    return Answer.UNKNOWN


def kind_of(before: Cell, after: Cell) -> str:
    if before.outcome.failed and after.outcome.failed:
        return "change"
    return "break" if after.outcome.failed else "fix"


def side(sighting: Sighting) -> Side:
    cell, stack = sighting.cell, sighting.stack
    assert cell and stack
    outcome = cell.outcome.value
    return Side(
        sighting.name, stack.torch, stack.cudnn, outcome, cell.signature, cell.message, stack
    )


def slowdown(base: Sequence[Cell], other: Sequence[Cell]) -> tuple[float, str] | None:
    """How many times slower `other` is, by its steady step or its first, whichever is worse.

    Each side is the median of its rounds, without the disturbed ones if it has others. A timeout
    counts as the time that it was given.
    """
    ratios = []
    for what, field in (("step", "median_s"), ("first step", "first_s")):
        times = [_seconds(cells, field) for cells in (base, other)]
        if times[0] and times[1]:
            telling = field == "median_s" or times[1] - times[0] > _FIRST_STEP_GAP_S
            ratios += [(times[1] / times[0], what)] if telling else []
    return max(ratios, default=None)


def _seconds(cells: Sequence[Cell], field: str) -> float | None:
    calm = [cell for cell in cells if not (cell.timing and cell.timing.disturbed)]
    values = [
        cell.duration_s if cell.outcome is Outcome.TIMEOUT else getattr(cell.timing, field, None)
        for cell in calm or cells
        if cell.outcome is Outcome.PASS or (cell.outcome is Outcome.TIMEOUT and field == "first_s")
    ]
    known = [value for value in values if value]
    return statistics.median(known) if known else None
