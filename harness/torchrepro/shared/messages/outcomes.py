"""How a cell or a call ended, and what was wrong with its outputs."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Optional

JUDGE_VERSION = 3
"""Rises whenever the same values could get another verdict."""
GARBAGE = 0.5
"""From this overall error on, an output no longer resembles the right one."""


class Outcome(Enum):
    PASS = "pass"
    WRONG = "wrong"
    ERROR = "error"
    CRASH = "crash"
    TIMEOUT = "timeout"
    OOM = "oom"
    SLOW = "slow"
    SKIP = "skip"
    INCONCLUSIVE = "inconclusive"

    @property
    def ran(self) -> bool:
        """Whether the cell says anything of the stack."""
        return self not in (Outcome.SKIP, Outcome.INCONCLUSIVE)

    @property
    def failed(self) -> bool:
        return self.ran and self is not Outcome.PASS


HARMLESS = {
    "cpu": (Outcome.PASS, Outcome.SKIP, Outcome.WRONG),
    "cuda": (Outcome.PASS, Outcome.SKIP, Outcome.WRONG, Outcome.ERROR),
}
"""After any other outcome, the process may be damaged. CUDA says so itself; the heap does not."""


class FaultKind(Enum):
    NAN = "has NaN"
    LACKS_NAN = "lacks NaN"
    INF = "has the wrong Inf"
    SHAPE = "has the wrong shape"
    DTYPE = "has the wrong dtype"
    ALIASING = "has the wrong aliasing"
    OUTSIDE = "has changed memory round it"
    DIFFERS = "differs"
    OFF = "off by"


@dataclass(frozen=True)
class Fault:
    """How one output is wrong."""

    output: str
    kind: FaultKind
    order: Optional[int] = None
    """For `OFF`, the nearest power of ten. 2 stands for any larger one, too."""

    @property
    def is_garbage(self) -> bool:
        """Whether the output no longer resembles the right one: an error of 0.32 or more."""
        if self.order is None:
            return self.kind in (FaultKind.NAN, FaultKind.INF)
        return self.order >= 0

    @property
    def words(self) -> str:
        if self.order is None:
            return self.kind.value
        return f"{self.kind.value} 1e{self.order}" + (" or more" if self.order >= 2 else "")


@dataclass(frozen=True)
class Element:
    """One wrong element. Its values are text, since JSON holds no NaN and few digits."""

    index: tuple[int, ...]
    got: str
    expected: str

    @property
    def words(self) -> str:
        return f"at {list(self.index)}: {self.got}, expected {self.expected}"


@dataclass(frozen=True)
class OutputError:
    """One output against the reference. `fault` and `detail` are sentences for a reader."""

    name: str
    limit: float
    overall: float
    worst: float
    fault: Optional[str] = None
    detail: Optional[str] = None
    rtol: Optional[float] = None
    atol: Optional[float] = None
    """The limits at which `torch.testing.assert_close` shows this output's fault."""
    wrong: Optional[int] = None
    """How many of its elements are wrong."""
    first_wrong: Optional[Element] = None
    worst_wrong: Optional[Element] = None


@dataclass(frozen=True)
class Result:
    """A later one replaces an earlier one."""

    outcome: Outcome
    checked: bool = True
    message: Optional[str] = None
    location: Optional[str] = None
    faults: tuple[Fault, ...] = ()
    errors: tuple[OutputError, ...] = ()
    precision: Optional[str] = None
    """The coarsest that any output was judged by."""
