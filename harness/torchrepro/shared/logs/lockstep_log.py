"""What the runs that follow one program on two stacks are told, and what they find.

Both sides import this module.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Optional

from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.logs.watch_log import CallSite
from torchrepro.shared.messages.outcomes import Fault


class Role(Enum):
    LEAD = "lead"
    """On the old stack, it records each call's values and each random draw."""
    FOLLOW = "follow"
    """On the new stack, it compares its values with those, and then takes them over."""
    CONTROL = "control"
    """On the old stack again, with rounding noise, it shows which differences mean nothing."""


class Part(Enum):
    INPUT = "input"
    RESULT = "result"
    LOSS = "loss"
    GRADIENT = "gradient"
    WEIGHTS = "weights"


@dataclass(frozen=True)
class LockstepPlan:
    role: Role
    folder: str
    budget_bytes: Optional[int] = None
    """Once the lead has met this many bytes of tensors, it stops where a step begins."""
    strength: float = 1.0
    """Of a control's rounding noise."""

    @property
    def run(self) -> str:
        return f"{self.role.value}-{self.strength}"


@dataclass(frozen=True)
class LocatedCall:
    operator: str
    place: CallSite


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies in a process's file of values."""

    offset: int
    shape: tuple[int, ...]
    dtype: str
    digest: str


@dataclass(frozen=True)
class Divergence:
    """A tensor that differs between the two runs. It is a suspect until the controls confirm it."""

    process: str
    key: str
    name: str
    part: Part
    site: LocatedCall
    step: int
    time: float
    """By a clock that all processes share."""
    fault: Fault
    stored: StoredTensor
    """The new stack's values."""
    precision: str
    origin: Optional[LocatedCall] = None
    """The earlier call that it comes from, if that one had no counterpart on the same inputs."""
    operators: tuple[str, ...] = ()
    """Those that made it on either stack, since the runs last agreed."""
    options: str = ""
    """How the call's other arguments differ, if they do."""
    detail: str = ""
    is_of_a_call: bool = False
    """Whether it is the result of one function, which had the same inputs in both runs."""

    @property
    def id(self) -> tuple[str, str, str]:
        return self.process, self.key, self.name

    @property
    def blamed(self) -> LocatedCall:
        return self.origin or self.site

    @property
    def is_at_its_source(self) -> bool:
        return self.is_of_a_call or (self.part is Part.GRADIENT and not self.origin)

    @property
    def is_from_outside(self) -> bool:
        """Whether it is data that the program brought into torch, and no operator's result."""
        return self.part is Part.INPUT and not self.operators


@dataclass(frozen=True)
class Suspects:
    divergences: tuple[Divergence, ...]


@dataclass(frozen=True)
class NoiseCheck:
    """A control's word on a suspect."""

    divergence: Divergence
    is_confirmed: bool
    unchecked: Optional[Reason] = None
    """Why it is not confirmed, unless rounding explains it."""


@dataclass(frozen=True)
class Visit:
    """The lead or the follower has reached a point. It is written at once, to outlive a kill."""

    process: str
    key: str
    site: LocatedCall
    is_compared: bool
    """Always true for the lead."""
    is_call: bool = False
    """Whether it is the result of one function call."""
    is_own: bool = False
    """Whether the user's code sees its tensors, or they are a loss or weights."""
    is_read: bool = False
    """Whether a library takes its values out of torch."""


@dataclass(frozen=True)
class NoWork:
    """A function ran no operator, as `contiguous` may on one stack and not on the other."""

    operator: str
    line: str


@dataclass(frozen=True)
class OutOfRoom:
    """The lead has stored as much as it may, and so stops the program."""


@dataclass(frozen=True)
class CallTimes:
    """One of the program's calls, with its shapes, as one stack ran it."""

    key: str
    site: LocatedCall
    backend: tuple[str, ...]
    samples_s: tuple[float, ...]


@dataclass(frozen=True)
class Warned:
    category: str
    text: str
    line: Optional[str] = None


ENTRIES = (Divergence, NoiseCheck, Visit, NoWork, OutOfRoom, CallTimes)
SUSPECTS_FILE = "suspects.json"
UNORDERED = "unordered"
"""The one name of all threads and workers of pools, which take their work in any order."""
