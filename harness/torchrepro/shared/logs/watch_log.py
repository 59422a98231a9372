"""What each process of a watched program writes to the scratch folder, for the runner to read.

Both sides import this, so it needs only the standard library of Python 3.9. A process has three
files: its log, with one entry a line; its slots, which outlive a crash; and Python's traceback of
a fatal signal.
"""

from __future__ import annotations

import signal
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Optional

from torchrepro.shared.calls.reasons import Unchecked

FOLDER_VARIABLE = "TORCHREPRO_WATCH"
SETTINGS_FILE = "settings.json"
FIRST = "first"
"""A link whose text is the id of the process that the command started as."""
LOG, SLOTS, FATAL = ".log", ".slots", ".fatal"
FATAL_SIGNALS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)
SLOT = struct.Struct("<qii")
"""For each thread: a count of all writes, its `Activity`, and the number of its call."""
SLOT_COUNT = 128


class Activity(IntEnum):
    NONE = 0
    RUNNING = 1
    CHECKING = 2


@dataclass(frozen=True)
class Settings:
    observers: Mapping[str, Any] = field(default_factory=dict)
    """Modules of `worker.observers` with their options, the outermost first."""
    steps: Optional[int] = None
    every_call: bool = False
    root: str = ""
    """The folder that the user's files are named from."""
    every_function: bool = False
    """Public functions are shown in every step, and inside attention layers and backward passes."""


@dataclass(frozen=True)
class CallSite:
    """The user's line that led to a call."""

    file: str
    number: int
    code: str = ""
    module: Optional[str] = None
    """The layer of the model, such as `ResNet.layer1.0.conv2`."""
    inside: Optional[str] = None
    """The line of a library that made the call for the user's line."""
    within: Optional[str] = None
    """The public function that the call is a part of."""
    backward: bool = False

    @property
    def line(self) -> str:
        return f"{self.file}:{self.number}"


@dataclass(frozen=True)
class Failure:
    """An exception that ended a process."""

    message: str
    place: Optional[CallSite] = None
    traceback: str = ""


@dataclass(frozen=True)
class Began:
    """The first entry."""

    pid: int
    is_main: bool
    rank: Optional[int] = None


@dataclass(frozen=True)
class TorchLoaded:
    version: str
    python: str = ""
    prefix: str = ""
    """`sys.executable`, and `sys.prefix` with its links resolved."""


@dataclass(frozen=True)
class WatchFailed:
    """The watch itself raised, and left the program to run alone."""

    message: str


@dataclass(frozen=True)
class Unseen:
    """A part of the program whose calls the watch cannot see, or a call on which it has failed."""

    what: str
    why: Unchecked
    place: Optional[CallSite] = None


@dataclass(frozen=True)
class ThreadRaised:
    failure: Failure


@dataclass(frozen=True)
class Dismissed:
    """The program ended one of its processes on purpose, so that one's log has no `Ended`."""

    pid: int


@dataclass(frozen=True)
class Ended:
    failure: Optional[Failure] = None
    interrupted: bool = False
    stopped: bool = False
    """It was ended by `Settings.steps`."""
    steps: int = 0
    watched_steps: int = 0
    status: int = 0
    """The exit code of a worker of `multiprocessing`, or the one given to `os._exit`."""


ENTRIES = (Began, TorchLoaded, WatchFailed, Unseen, ThreadRaised, Dismissed, Ended)
