"""The two things that a bisect can follow: a cell's outcome, or its time."""

import dataclasses
from dataclasses import dataclass

from torchrepro.features.bisect import results
from torchrepro.features.bisect.results import VersionResult
from torchrepro.features.bisect.trials import Trials
from torchrepro.model.cells.cell_ids import CellId
from torchrepro.model.cells.records import Cell
from torchrepro.model.environments import Environment
from torchrepro.shared.messages.outcomes import Outcome

END_TRIES = 3
FLAKY_TRIES = 12


@dataclass(frozen=True)
class OutcomeQuestion:
    trials: Trials
    cell_id: CellId
    tries: int = 1
    fresh: bool = False

    def look(self, rung: Environment, *, confirming: bool = False) -> VersionResult:
        """What the version does. `confirming` looks anew, in fresh interpreters."""
        fresh = self.fresh or confirming
        return self.trials.see(rung, self.cell_id, self.tries, fresh=fresh, again=confirming)

    def kind(self, before: Cell, after: Cell) -> str | None:
        return results.flip_between(before, after)


@dataclass(frozen=True)
class TimeQuestion:
    """A version that is `ratio` times slower than `base` is given the outcome `slow`."""

    trials: Trials
    cell_id: CellId
    base: Environment
    ratio: float

    def look(self, rung: Environment, *, confirming: bool = False) -> VersionResult:
        if rung == self.base:
            return self.trials.see(rung, self.cell_id, fresh=confirming, again=confirming)
        base, other = self.trials.race(self.base, rung, self.cell_id, fresh=confirming)
        return judged(base, other, self.ratio)

    def kind(self, before: Cell, after: Cell) -> str | None:
        if before.outcome is after.outcome:
            return None
        return "slowdown" if after.outcome is Outcome.SLOW else "speedup"


Question = OutcomeQuestion | TimeQuestion


def judged(base: VersionResult, other: VersionResult, limit: float) -> VersionResult:
    old, new = base.cell, other.cell
    if not (old and new and (measured := results.slowdown(old, new))):
        return VersionResult(other.name, other.stack, problem=f"no timing ({other.describe()})")
    ratio, what = measured
    cell = dataclasses.replace(
        new,
        outcome=Outcome.SLOW if ratio >= limit else Outcome.PASS,
        signature=f"over {limit:g}x the time of {base.name}" if ratio >= limit else None,
        message=f"its {what} takes {ratio:,.2f}x the time that it takes on {base.name}"
        + results.clocks(old, new, limit),
    )
    return dataclasses.replace(other, cells=(cell,))
