"""What each process of a watched program writes to the scratch folder, for the runner to read.

Both sides import this, so it needs only the standard library of Python 3.9. A process has three
files: its log, with one entry a line; its slots; and Python's traceback of a fatal signal.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Optional

from torchrepro.shared.codec import encode

FOLDER_VARIABLE = "TORCHREPRO_WATCH"
SETTINGS_FILE = "settings.json"
LOG, SLOTS, FATAL = ".log", ".slots", ".fatal"
SLOT = struct.Struct("<ii")
"""For each thread, its `Activity` and the number of the call. It outlives a crash."""
SLOT_COUNT = 128


class Activity(IntEnum):
    NONE = 0
    RUNNING = 1
    CHECKING = 2


def dumps(entry: object) -> bytes:
    return json.dumps({"type": type(entry).__name__, **encode(entry)}).encode() + b"\n"


@dataclass(frozen=True)
class Settings:
    observers: Mapping[str, Any] = field(default_factory=dict)
    """Modules of `worker.observers` with their options, the outermost first."""
    steps: Optional[int] = None
    every_call: bool = False
    root: str = ""
    """The folder that the user's files are named from."""


@dataclass(frozen=True)
class Place:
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
    place: Optional[Place] = None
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


@dataclass(frozen=True)
class WatchFailed:
    """The watch itself raised, and left the program to run alone."""

    message: str


@dataclass(frozen=True)
class Unseen:
    """A part of the program whose calls the watch cannot see."""

    what: str
    reason: str


@dataclass(frozen=True)
class Ended:
    failure: Optional[Failure] = None
    interrupted: bool = False
    stopped: bool = False
    """It was ended by `Settings.steps`."""
    steps: int = 0
    watched_steps: int = 0


ENTRIES = (Began, TorchLoaded, WatchFailed, Unseen, Ended)
