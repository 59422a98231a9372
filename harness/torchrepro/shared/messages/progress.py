"""What a child says during a cell. It sends each fact at once, so that it outlives a crash."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Optional, Protocol

COMPILING_S = 900.0
"""What a time limit allows for the compiler, whose first build is slow on a busy machine."""
LONG_STEP_S = 0.5
"""A step that takes longer is timed once, unless its cell is timed in full."""
KEPT_KERNELS = 5
"""How many of a step's longest kernels its timing names."""
ROUND = "round"
"""In place of a device in `Enter`: the child waits for its next round against another stack."""


class Phase(Enum):
    START = "start"
    LOAD = "load"
    CONTEXT = "context"
    REHEARSAL = "rehearsal"
    SET_UP = "set-up"
    STEP = "step"
    TRACE = "trace"
    TIMING = "timing"
    QUEUE = "queue"
    REFERENCE = "reference"
    VERDICT = "verdict"
    EXIT = "exit"


class Room(Enum):
    """How much of its device a phase needs."""

    BESIDE = "beside"
    """It works beside other cells: on a CPU, on one core."""
    TUNING = "tuning"
    """cuDNN autotunes: nearly all of that is building plans, so such cells share the GPU."""
    MEASURING = "measuring"
    """On a GPU, no other cell samples or autotunes meanwhile. On a CPU, its threads have cores."""
    ALONE = "alone"
    """No other cell works on the device at all."""


@dataclass(frozen=True)
class Enter:
    """Starts a phase, which needs a turn on `device`, or none."""

    phase: Phase
    device: Optional[str] = None
    room: Room = Room.BESIDE


@dataclass(frozen=True)
class Proceed:
    """The runner holds the turn that the child asked for."""


@dataclass(frozen=True)
class Kernels:
    backend: tuple[str, ...]
    kernels: tuple[str, ...]
    graph_breaks: tuple[str, ...] = ()


@dataclass(frozen=True)
class CompilerSteps:
    """In a cell with a `CompilerChange`: each subsystem's passes or operators so far, in order."""

    applied: Mapping[str, tuple[str, ...]]


@dataclass(frozen=True)
class FirstCall:
    seconds: float
    precision: str


@dataclass(frozen=True)
class Timing:
    median_s: float
    first_s: Optional[float] = None
    samples_s: tuple[float, ...] = ()
    calls_per_sample: int = 1
    peak_bytes: Optional[int] = None
    disturbed: bool = False
    """Its threads had to wait for cores, or its kernels for the GPU, each time it was sampled."""
    device_s: Optional[float] = None
    """The median time that the step's kernels took on the GPU."""
    device_samples_s: tuple[float, ...] = ()
    kernels_s: Mapping[str, float] = field(default_factory=dict, hash=False)
    """The longest kernels' shares of `device_s`, by name."""


@dataclass(frozen=True)
class Remarks:
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


class Reporter(Protocol):
    """A child's end of the conversation."""

    def send(self, message: object) -> None: ...

    def enter(self, phase: Phase, device: str | None = None, room: Room = Room.BESIDE) -> None:
        """Start a phase with a new time limit, once the runner has a turn on `device`."""


@dataclass(frozen=True)
class Imported:
    """The user's own files that a process has imported, each with its digest."""

    files: Mapping[str, str]

    @staticmethod
    def digest(path: str) -> str:
        with open(path, "rb") as file:
            return hashlib.sha256(file.read()).hexdigest()[:16]
