"""Writing a capture's folder, whose format `torchrepro.shared.calls.description` defines."""

from __future__ import annotations

import itertools
import mmap
import os
import threading

from torchrepro.shared import protocol
from torchrepro.shared.calls.description import LOG_FILE, SLOT, SLOTS_FILE, Position

_SLOTS = 256


class LogWriter:
    """The slots are mapped memory, so that entering a call costs no system call."""

    def __init__(self, folder: str) -> None:
        self.positions: dict[int, Position] = {}
        """By thread, in the order of entry."""
        self._path = os.path.join(folder, LOG_FILE)
        self._offsets: dict[int, int] = {}
        self._writes = itertools.count(1)
        self._lock = threading.Lock()
        with open(os.path.join(folder, SLOTS_FILE), "w+b") as file:
            file.write(bytes(_SLOTS * SLOT.size + 1))
            file.flush()
            self._memory = mmap.mmap(file.fileno(), 0)

    def write(self, entry: object) -> None:
        # The file is opened each time, since a script may close descriptors that it does not know.
        with self._lock, open(self._path, "ab") as file:
            file.write(protocol.dumps(entry))

    def enter(self, position: Position) -> None:
        thread = threading.get_ident()
        self.positions[thread] = position
        self._fill_slot(thread, next(self._writes), position)

    def leave(self, thread: int | None = None) -> None:
        thread = thread or threading.get_ident()
        if position := self.positions.pop(thread, None):
            self._fill_slot(thread, -next(self._writes), position)

    def mark_cut_short(self) -> None:
        """This works on a full disk too, since the byte is there already."""
        self._memory[-1] = 1

    def _fill_slot(self, thread: int, count: int, position: Position) -> None:
        if thread not in self._offsets:
            with self._lock:
                self._offsets[thread] = len(self._offsets) % _SLOTS * SLOT.size
        SLOT.pack_into(self._memory, self._offsets[thread], count, *vars(position).values())
