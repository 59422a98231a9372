"""Between a runner and the fork server."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

CHANNEL_LOST = 121
"""A child's exit status when the case has closed the socket to the runner."""
COMPILES_ON = "TORCHREPRO_COMPILES_ON"
"""The variable that tells a fork server for which device its children will compile."""
BYTECODE = "TORCHREPRO_BYTECODE"
"""The variable that names a folder for the bytecode of a torch that was installed without any."""


@dataclass(frozen=True)
class Ready:
    """The server has imported torch."""


@dataclass(frozen=True)
class Spawn:
    """Asks for a child. The child's socket and its output pipe are sent along with it."""

    fresh: bool
    env: Mapping[str, str]
    cwd: str


@dataclass(frozen=True)
class Started:
    pid: int


@dataclass(frozen=True)
class Exited:
    status: int
    """Negative for a signal."""
