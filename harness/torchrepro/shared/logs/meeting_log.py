"""What a run writes down of its model, at the points that any other run of that model has too.

Both sides import this module. docs/upgrade-gate.md has the method.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Optional

from torchrepro.shared.logs.watch_log import CallSite

LEAST_NOISE = 2.0**-18
"""A control's noise in float32. It stands for all the roundings of a long sum."""


class Stage(Enum):
    """In the order of a step."""

    START = "start"
    DATA = "data"
    DROPOUT = "dropout"
    INPUT = "input"
    """What a module is given, if no module has made it."""
    RESULT = "result"
    PADDING = "padding"
    """The rows of a result that the model's mask leaves out."""
    LOSS = "loss"
    UPSTREAM = "upstream"
    """The gradient of a module's result."""
    DOWNSTREAM = "downstream"
    """The gradient of its input."""
    UNCLIPPED = "unclipped"
    GRADIENT = "gradient"
    WEIGHTS = "weights"
    BUFFER = "buffer"


@dataclass(frozen=True)
class MeetingPlan:
    steps: Optional[int] = None
    """With None, as many as are cheap."""
    calls: Optional[int] = None
    """Ends a program that trains nothing."""
    has_dropout: bool = True
    is_in_lockstep: bool = False
    """Whether its calls are followed too, which keeps the runs together and ends them."""


@dataclass(frozen=True)
class Sketch:
    """A tensor, folded into a few sums with random signs. They keep lengths and angles."""

    stage: Stage
    name: str
    """Of a module or a parameter, in its model."""
    item: str
    """Which tensor of which call of that module."""
    step: int
    shape: tuple[int, ...]
    """Of one example, if it has `rows`. A padded axis has the size -1."""
    dtype: str
    values: str
    """float32, in base64."""
    has_nan: bool
    place: CallSite
    rows: int = 0
    """How many examples it holds, each with sums of its own. 0 if it has no axis of examples."""
    call: int = -1
    """Which call of a model it belongs to, as its process counts them."""
    source: str = ""
    """The module's class, and where its code is."""
    generators: str = ""
    """A digest of their state, if the model has drawn from them by now."""
    is_output: bool = False
    """Whether the model gives it to the program."""
    learns: bool = False


@dataclass(frozen=True)
class Updated:
    """An optimizer has taken a step."""

    step: int
    place: CallSite
    reduces: bool = False
    """Whether it exchanged tensors with other ranks, and so may combine their gradients itself."""
    overflowed: bool = False
    """Whether a `GradScaler` would have skipped it."""


@dataclass(frozen=True)
class Uncleared:
    """This step adds its gradients to those of the last."""

    step: int


@dataclass(frozen=True)
class Rounds:
    """A control has met an operator that works in this format."""

    format: str


@dataclass(frozen=True)
class Chooses:
    """A control has met an operator whose result can jump, as a ReLU's gradient does."""


@dataclass(frozen=True)
class Compiled:
    """A graph has run, and hides the modules in it."""


@dataclass(frozen=True)
class LeftOut:
    """This step has more calls of a model than are recorded."""

    step: int


ENTRIES = (Sketch, Updated, Uncleared, Rounds, Chooses, Compiled, LeftOut)
