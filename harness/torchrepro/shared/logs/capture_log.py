"""The entries that the recorder adds to a watched process's log."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Optional

from torchrepro.shared.calls.description import Call, Layout
from torchrepro.shared.logs.watch_log import CallSite

OBSERVER = "recorder"


@dataclass(frozen=True)
class CaptureSettings:
    steps: Optional[int] = None
    seconds: Optional[float] = None
    save_tensors: bool = False
    sync: bool = False


@dataclass(frozen=True)
class Recorded:
    number: int
    call: Call
    is_over_limit: bool
    """Such a call goes into the case file only if it fails."""


@dataclass(frozen=True)
class Returned:
    call: int
    outputs: tuple[Layout, ...]


@dataclass(frozen=True)
class Pass:
    """A call's forward or backward pass at one place. A thread's slot holds its number."""

    number: int
    call: int
    place: CallSite
    order: int = 0
    gradients: Mapping[str, Layout] = field(default_factory=dict)


@dataclass(frozen=True)
class PassFailed:
    number: int
    error: Optional[str]
    """None for a call that made NaN from finite inputs."""


@dataclass(frozen=True)
class GpuMemory:
    free: int
    total: int

    @property
    def is_nearly_full(self) -> bool:
        return self.free < max(self.total // 20, 1 << 29)


@dataclass(frozen=True)
class NotRecorded:
    what: str


@dataclass(frozen=True)
class OutOfTime:
    """The recorder has stopped the program, as `CaptureSettings.seconds` asks."""


@dataclass(frozen=True)
class ProgramRaised:
    error: str
    by_call: bool


ENTRIES = (Recorded, Returned, Pass, PassFailed, GpuMemory, NotRecorded, OutOfTime, ProgramRaised)


def tensors_file(call: int, failure: PassFailed | None = None) -> str:
    """Holds the inputs of a call's latest run, or of the run that failed."""
    if failure is None:
        return f"latest-{call}.pt"
    return f"raised-{call}.pt" if failure.error else f"nan-{call}.pt"
