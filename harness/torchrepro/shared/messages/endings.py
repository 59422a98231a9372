"""How the processes and the tests of a user's command ended."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Optional

from torchrepro.shared.messages.outcomes import Outcome

ENDINGS = "TORCHREPRO_ENDINGS"
"""The variable that names the file to which each process of a bisected command adds messages."""


@dataclass(frozen=True)
class Frame:
    file: str
    line: int


@dataclass(frozen=True)
class Ended:
    """How one process of a user's command failed, or how one of its pytest tests ended."""

    outcome: Optional[Outcome]
    """None for a test that has only started."""
    test: Optional[str] = None
    message: Optional[str] = None
    """None for a process that chose a status and gave no reason."""
    frames: tuple[Frame, ...] = ()
    """Outermost first."""
    is_main: bool = False
    """Whether it is the process that the command started as."""


@dataclass(frozen=True)
class GpuUsed:
    """A user's command has started CUDA."""

    gpu: str
    capability: str
    driver: Optional[str]


@dataclass(frozen=True)
class TorchImported:
    prefix: str
    """The process's `sys.prefix`, with its links resolved."""
