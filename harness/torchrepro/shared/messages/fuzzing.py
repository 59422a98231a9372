"""Between `fuzz` and its children.

A `call` or a `judgement` is a record of `calls`, in the form that `encode` gives it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Optional

from torchrepro.shared.messages.stacks import Mode

EFFORT_OF_COMPILING = 2000
"""Of a fuzzed call, where a small eager one has 1."""
LAYOUT_CAUSE = ": the layout of "
"""In the cause of a suspect that is right with dense tensors."""


@dataclass(frozen=True)
class FuzzTask:
    """The child that gets one answers it, says `Tidied`, and waits for another."""


@dataclass(frozen=True)
class HarvestTask(FuzzTask):
    """Writes torch's own samples to `folder`. Answered by `Harvested` or `Raised`."""

    folder: str
    wanted: tuple[str, ...] = ()
    """Operators as a user names them. None stands for all."""


@dataclass(frozen=True)
class Harvested:
    names: tuple[str, ...] = ()
    """Of all the operators that have samples, wanted or not."""


@dataclass(frozen=True)
class RecordTask(FuzzTask):
    """Adds the calls of a case to the samples in `folder`. Answered by `Harvested` or `Raised`."""

    folder: str
    path: str
    case: str
    mode: Mode


@dataclass(frozen=True)
class OperatorsTask(FuzzTask):
    """Answered by `Operators`."""

    folder: str
    wanted: tuple[str, ...] = ()
    samples_only: bool = False


@dataclass(frozen=True)
class Operators:
    weights: Mapping[str, float]
    """Each wanted operator's share of the time."""
    compiled_weights: Mapping[str, float]
    names: tuple[str, ...]
    unknown: tuple[str, ...]
    """The wanted names that fit no operator."""


@dataclass(frozen=True)
class RoundTask(FuzzTask):
    """One new call of an operator, and its variations. Answered by `Round`."""

    folder: str
    operator: str
    seed: str
    modes: tuple[Mode, ...]
    """They have one device, and are all compiled or all eager."""
    kernels: tuple[str, ...] = ()
    """Those that this operator's earlier rounds reached."""
    samples_only: bool = False
    huge: bool = False
    first_step: int = 0
    """The steps before it were taken by a child that has died."""


@dataclass(frozen=True)
class Suspect:
    call: Any
    seed: int
    judgement: Any
    cause: str
    """Equal for the calls that are taken to show one fault."""


@dataclass(frozen=True)
class Round:
    """The round so far. It is sent before each call, and at the end."""

    calls: int = 0
    """Those that torch took. `refused` are the others."""
    refused: int = 0
    checked: int = 0
    waived: tuple[str, ...] = ()
    """For each call that a waiver left unchecked, that waiver."""
    effort: float = 0.0
    """An estimate of the time taken, in small calls. A clock would make runs unrepeatable."""
    operators: tuple[str, ...] = ()
    kernels: tuple[str, ...] = ()
    """Those that are new to the operator."""
    suspects: tuple[Suspect, ...] = ()
    step: int = 0
    running: Optional[Suspect] = None
    """What to report if the child dies now."""


@dataclass(frozen=True)
class InvestigateTask(FuzzTask):
    """Answered by `SuspectShrunk`: at once if the suspect fails again, and when it is shrunk."""

    suspect: Suspect
    seconds: float


@dataclass(frozen=True)
class SuspectShrunk:
    investigation: Any
    cause: str
