"""What a capture saw: operator calls without their values, and the one that failed."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from torchrepro.shared.calls.description import Call, GpuMemory


class Ending(Enum):
    RAISED = auto()
    CAUGHT = auto()
    DIED = auto()
    UNFINISHED = auto()
    NAN = auto()


@dataclass(frozen=True)
class FailedCall:
    ending: Ending
    call: Call
    order: int
    message: str
    tensors: str | None = None
    """The file that holds its inputs, if they were asked for."""
    gpu_memory: GpuMemory | None = None
    """As it was at the failure, or when last read before it."""


@dataclass(frozen=True)
class Recording:
    torch: str | None = None
    """None if the program never imported it."""
    calls: tuple[Call, ...] = ()
    """The failure's call is the first."""
    failure: FailedCall | None = None
    error: str | None = None
    """What ended the program, if no recorded call did."""
    last: Call | None = None
    """The call that returned last."""
    stopped: str | None = None
    unseen: tuple[str, ...] = ()
    left_out: int = 0
    is_cut_short: bool = False
