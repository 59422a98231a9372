"""What is said of a kernel that is not torch's. Both sides import this module."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Optional


class Relation(Enum):
    """What a call owes. Each value says how it fails, as the rest of a sentence about it."""

    REFERENCE = "differs from its reference"
    FORMULA = "differs from the formula that it computes"
    DERIVATIVE = "has a backward pass that is not its derivative"
    SECOND_DERIVATIVE = "has a second derivative that is not that of its gradient"
    TANGENT = "has a forward-mode derivative that is not its own"
    LOST_GRADIENT = "loses a gradient that its dtype can hold"
    LOST_RESULT = "loses a result that its dtype can hold"
    NEEDLESS_NAN = "makes NaN from valid arguments"
    IMPOSSIBLE = "gives values that its own distribution rules out"
    LEFT_OUT = "leaves a gradient out"
    LINEAR = "is not linear in its upstream gradient"
    CUT = "cuts a gradient"
    LAYOUT = "gives other results for the same values in other strides"
    REPEAT = "gives other results when it is called again"
    UNWRITTEN = "leaves memory unwritten"
    READS_OUTSIDE = "reads outside its tensors"
    WRITES_OUTSIDE = "writes outside its tensors"
    OVERWRITES = "overwrites a tensor behind autograd's back"
    STALE_ARGUMENT = (
        "reads an argument in its backward pass that was changed after its forward pass"
    )
    ROWS = "gives a row other results in another place of the batch"
    CONFIGURATION = "gives other results in another autotune configuration"
    STALE_CAST = "reads an autocast copy of a weight that is out of date"
    WRITTEN_TWICE = "updates a buffer a second time as a checkpoint is recomputed"
    UNREDUCED = "ends before FSDP has reduced the gradients"
    RECOMPUTED = "gives other values as a checkpoint is recomputed"
    SOURCE = "differs from its own Python, run uncompiled"
    MODULE = "differs from the module that it was made from"
    PLAIN_FORM = "differs from the same work with a loop and ordinary autograd"
    DROPPED_CAST = "drops a cast that its source asks for"
    HOOK = "hides a part of a gradient from its hook"
    REPLAY = "differs from the same work, run eagerly"
    STALE_MEMORY = "replays on a tensor that the program has replaced"
    OVERWRITTEN_RESULT = "overwrites a result that the program still reads"
    READS_UNWRITTEN = "reads memory that nothing has written"
    DISTRIBUTION = "draws from the wrong distribution"
    DROPOUT_MASK = "has a backward pass that does not use its forward pass's dropout mask"
    REPLICAS = "leaves the replicas of a model different"
    UNTRAINED = "leaves what it has read without a gradient"
    UNEXCHANGED = "is left out of the backward pass"
    SPOILT_INPUT = "overwrites what a rank has only given"
    STALE_SAVED = "reads a saved tensor that has changed since the forward pass"
    UPDATED_TWICE = "updates a weight twice"
    SHARED_STATE = "shares its state with another optimizer or weight"
    SHARED_GRADIENT = "has two weights spoil each other's gradient"
    REPLACED_WEIGHT = "updates a weight that the model has replaced"
    SHARDED = "differs from the same call on whole tensors"

    @property
    def key(self) -> str:
        """Its name in JSON."""
        return self.name.lower()


class Basis(Enum):
    """What a kernel was held to, the weakest first."""

    SURROGATE = "surrogate"
    CONSISTENCY = "consistency"
    FORMULA = "formula"
    REFERENCE = "reference"


@dataclass(frozen=True)
class Evidence:
    basis: Basis = Basis.CONSISTENCY
    name: Optional[str] = None
    """Of the formula, the reference or the kind of surrogate."""


@dataclass(frozen=True)
class Provenance:
    """Where a kernel comes from."""

    package: Optional[str] = None
    version: Optional[str] = None
    launches: tuple[str, ...] = ()
    """The Triton functions that it launched."""

    @property
    def words(self) -> str:
        release = " ".join(filter(None, (self.package, self.version)))
        return ", ".join(filter(None, (release, *self.launches)))
