"""What is found out about a single call. Both sides import this module."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Optional

from torchrepro.shared.calls.description import Call
from torchrepro.shared.calls.kernels import Relation
from torchrepro.shared.calls.reasons import Reason, Unchecked
from torchrepro.shared.messages.outcomes import Element, Fault, FaultKind, Outcome

FINITE_DIFFERENCES = "slope_"
"""Starts a fault's output if a gradient disagrees with finite differences, in float64 too."""
EXACT_VALUES = "exact_"
"""Starts it if sampled elements disagree with exact arithmetic, which float64 does not show."""
_WORDS = {
    FaultKind.NAN: "gives NaN",
    FaultKind.LACKS_NAN: "loses a NaN",
    FaultKind.INF: "gives the wrong Inf",
    FaultKind.SHAPE: "gives the wrong shape",
    FaultKind.DTYPE: "gives the wrong dtype",
    FaultKind.ALIASING: "has the wrong aliasing",
    FaultKind.OUTSIDE: "writes outside its output",
    FaultKind.DIFFERS: "gives wrong values",
}
_ENDS = {
    Outcome.ERROR: "raises",
    Outcome.CRASH: "crashes",
    Outcome.TIMEOUT: "hangs",
    Outcome.OOM: "runs out of memory",
}


@dataclass(frozen=True)
class Judgement:
    """A call is right (`PASS`), faulty, or `INCONCLUSIVE` with the reason why it is unchecked."""

    outcome: Outcome
    unchecked: Optional[Unchecked] = None
    faults: tuple[Fault, ...] = ()
    detail: str = ""
    """A line for each faulty output."""
    overflows: bool = False
    """Whether finite inputs gave NaN or Inf, as they do in exact arithmetic."""
    error: Optional[str] = None
    extent: str = ""
    """`detail` without any element's value, for text that may be posted."""
    relation: Optional[Relation] = None
    """For a custom kernel, what it owes and has broken."""
    harm: str = ""
    """For a fault that needs a reader, who that was."""
    inexact: Optional[Element] = None
    """For a fault that only exact arithmetic shows, its worst element."""

    @property
    def checked(self) -> bool:
        return self.outcome in (Outcome.PASS, Outcome.WRONG)

    @property
    def shows_no_fault(self) -> bool:
        """Whether the call ran, and is right or unchecked."""
        return self.outcome is Outcome.PASS or self.unchecked is not None

    @property
    def reason(self) -> Reason | None:
        return self.unchecked.reason if self.unchecked else None

    @property
    def fails_finite_differences(self) -> bool:
        return any(each.output.startswith(FINITE_DIFFERENCES) for each in self.faults)

    @property
    def words(self) -> str:
        """What the operator does, as the rest of a sentence that starts with its name."""
        if self.outcome in _ENDS:
            return _ENDS[self.outcome]
        if self.outcome is not Outcome.WRONG:
            return "is right" if self.checked else "could not be checked"
        if self.relation:
            return self.relation.value
        if not self.faults:
            return _WORDS[FaultKind.DIFFERS]
        worst = min(self.faults, key=lambda e: (list(FaultKind).index(e.kind), -(e.order or 0)))
        if worst.order is None:
            return _WORDS[worst.kind]
        if worst.order >= 1:
            return "gives garbage"
        size = f"{10.0 ** (worst.order + 2):g}%" if worst.order >= -3 else f"1e{worst.order}"
        return f"is off by about {size}"


def unchecked(reason: Reason, detail: str = "") -> Judgement:
    return Judgement(Outcome.INCONCLUSIVE, Unchecked(reason, detail))


@dataclass(frozen=True)
class Investigation:
    call: Call
    """The smallest that was found to fail as the given one does."""
    judgement: Judgement
    seed: int = 0
    reproduces: bool = False
    """Whether it fails alone, with made-up values."""
    needs_values: bool = False
    """Whether it fails alone only with its real values."""
    trigger: tuple[str, ...] = ()
    workarounds: tuple[str, ...] = ()
    """Those that were tried, and gave right values."""
    is_complete: bool = True
    """False if it is only the call as the program made it."""

    @property
    def passes_alone(self) -> bool:
        """Whether a new process gives right results, even for its real values."""
        return self.is_complete and not (self.reproduces or self.needs_values)
