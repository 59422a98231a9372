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

    @property
    def id(self) -> tuple[str, str, str]:
        return self.process, self.key, self.name

    @property
    def blamed(self) -> LocatedCall:
        return self.origin or self.site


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
class Counts:
    """How far one process got."""

    calls: int
    """The calls that the lead recorded, or that the follower compared on equal inputs."""
    results: int
    """The same for what the user's own code sees, and for losses and weights."""
    steps: int
    seen: int = 0
    """The calls that the follower made, whether or not the lead had."""
    is_cut: bool = False
    """Whether it ran out of room, and so stopped the program."""
    random: tuple[str, ...] = ()
    """The functions that differed after a draw which could not be replayed."""
    nan_from: Optional[int] = None
    """The first step whose loss was NaN or Inf."""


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


SUSPECTS_FILE = "suspects.json"
