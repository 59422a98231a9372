"""A capture's scratch folder, written so that it outlives the process at any instant.

`journal` has a JSON line for each new fact. `flight` is mapped memory with a slot for each
thread, which names the call that the thread is inside at the cost of no system call.
"""

from __future__ import annotations

import itertools
import json
import mmap
import os
import struct
import threading
from typing import Any

_SLOTS = 256
# Turn (negative once left), call, backward or -1, site, order of the derivative.
_SLOT = struct.Struct("5q")

Flight = tuple[int, int, int, int]


class Journal:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.flights: dict[int, Flight] = {}
        """By thread, in the order of entry."""
        self._path = os.path.join(folder, "journal")
        self._slots: dict[int, int] = {}
        self._turns = itertools.count(1)
        self._lock = threading.Lock()
        with open(os.path.join(folder, "flight"), "w+b") as file:
            file.write(bytes(_SLOTS * _SLOT.size + 1))
            file.flush()
            self._memory = mmap.mmap(file.fileno(), 0)

    def write(self, kind: str, **facts: Any) -> None:
        # Opened each time: the script may close descriptors that it does not know.
        with self._lock, open(self._path, "a") as file:
            file.write(json.dumps({"kind": kind, **facts}) + "\n")

    def enter(self, flight: Flight) -> None:
        thread = threading.get_ident()
        self.flights[thread] = flight
        _SLOT.pack_into(self._memory, self._offset(thread), next(self._turns), *flight)

    def leave(self, thread: int | None = None) -> None:
        thread = thread or threading.get_ident()
        if flight := self.flights.pop(thread, None):
            _SLOT.pack_into(self._memory, self._offset(thread), -next(self._turns), *flight)

    def mark_broken(self) -> None:
        """The last byte of `flight` says that the journal lacks its end, on a full disk too."""
        self._memory[-1] = 1

    def _offset(self, thread: int) -> int:
        if thread not in self._slots:
            with self._lock:
                self._slots[thread] = len(self._slots) % _SLOTS * _SLOT.size
        return self._slots[thread]
