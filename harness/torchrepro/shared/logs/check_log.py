"""What the checker adds to a watched process's log. Both sides import this module."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Optional

from torchrepro.shared.calls.description import Call
from torchrepro.shared.calls.judgements import Investigation, Judgement
from torchrepro.shared.calls.kernels import Evidence, Provenance
from torchrepro.shared.calls.reasons import Reason, Unchecked
from torchrepro.shared.logs.watch_log import CallSite

COMPILED = "torch.compile"
"""In place of an operator's name, for a graph."""
JOB_LOG = ".entries"


class Level(Enum):
    OPERATOR = "operator"
    WHOLE = "whole"
    """A public function with its gradient."""
    GRAPH = "graph"
    KERNEL = "kernel"
    """One pass of a kernel that is not torch's."""


@dataclass(frozen=True)
class NewCall:
    """A distinct call, written before it runs."""

    number: int
    operator: str
    level: Level
    place: CallSite
    identity: str
    """Equal in all processes."""
    call: Optional[Call] = None


@dataclass(frozen=True)
class Judged:
    number: int
    unchecked: Optional[Unchecked] = None


@dataclass(frozen=True)
class Waived:
    """One run of a call, even of one that was right before."""

    number: int
    reason: Reason


@dataclass(frozen=True)
class KernelShown:
    number: int
    provenance: Provenance
    evidence: Optional[Evidence] = None
    """What it was held to, if it was checked."""


@dataclass(frozen=True)
class Found:
    """A call that is faulty at one line."""

    number: int
    place: CallSite
    step: int
    judgement: Judgement
    call: Optional[Call] = None
    """With the ranges of its values."""
    function: Optional[Call] = None
    """The public function that made it, if it is an operator."""


@dataclass(frozen=True)
class Met:
    """A distinct call of a public function, or a graph, to be held against the known faults."""

    call: Call
    place: CallSite
    operators: tuple[str, ...] = ()
    """Those of a graph."""


@dataclass(frozen=True)
class UsedGpu:
    name: str
    cudnn: Optional[str] = None


@dataclass(frozen=True)
class Investigated:
    number: int
    investigation: Investigation
    values_file: Optional[str] = None
    operator: Optional[str] = None
    place: Optional[CallSite] = None
    """The last two are for a graph: the part of it that is still wrong when compiled alone."""


@dataclass(frozen=True)
class Deferred:
    """Work on copies, for a process of its own once the program has ended."""

    file: str
    """That process adds its entries to a file of this name with `JOB_LOG` after it."""


class Reach(Enum):
    """How far a call's wrong elements were seen to get, the worst first."""

    LOSS = "the loss"
    GRADIENT = "a gradient"
    WEIGHTS = "a weight or a buffer"
    OUTPUT = "an output"
    UNKNOWN = "unknown"
    PADDING = "padding"
    """They lie in rows that are wholly masked, and reach no loss or gradient."""
    NOTHING = "nothing"

    @property
    def is_harmless(self) -> bool:
        return self in (Reach.PADDING, Reach.NOTHING)


@dataclass(frozen=True)
class Traced:
    operator: str
    line: str
    reach: Reach


class Cause(Enum):
    KERNEL = "kernel"
    MATHEMATICS = "mathematics"
    GIVEN = "given"
    """It came in with the data, a weight or a constant."""
    UNJUDGED = "unjudged"
    """The call that made it is known, but not whether it was right to."""
    UNKNOWN = "unknown"
    """It was made in a part of a step that ran unseen."""


@dataclass(frozen=True)
class Origin:
    cause: Cause
    operator: Optional[str] = None
    place: Optional[CallSite] = None
    dtype: Optional[str] = None
    magnitude: Optional[float] = None
    """If it is an overflow: the dtype, and to two digits the size that does not fit it."""


class Carrier(Enum):
    LOSS = "the loss"
    GRADIENT = "a gradient"
    OUTPUT = "the model's output"


@dataclass(frozen=True)
class NonFinite:
    """A later entry for the same step and carrier replaces it."""

    what: Carrier
    value: str
    step: int
    origin: Origin
    is_recovered: bool = False
    """Whether a `GradScaler` skipped its updates, and training went on."""

    @property
    def is_failure(self) -> bool:
        """An output may be meant to hold NaN. A gradient counts once an optimizer is given it."""
        return self.what is not Carrier.OUTPUT and not self.is_recovered


ENTRIES = (
    *(NewCall, Judged, Waived, KernelShown, Found, Met, UsedGpu),
    *(Investigated, Deferred, Traced, NonFinite),
)
