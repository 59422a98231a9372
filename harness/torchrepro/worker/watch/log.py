"""Writing one process's files, whose format `watch_log` defines. It needs no torch."""

from __future__ import annotations

import contextlib
import faulthandler
import glob
import itertools
import mmap
import os
import tempfile
import threading

from torchrepro.shared.logs import watch_log
from torchrepro.shared.logs.watch_log import SLOT, SLOT_COUNT, Activity
from torchrepro.shared.messages import wire


def mark_as_cut_short(folder: str) -> None:
    """For a process that has no room for a log: the mark goes into the files that are there."""
    for path in glob.glob(f"{glob.escape(folder)}/*{watch_log.SLOTS}"):
        with contextlib.suppress(OSError), open(path, "r+b", buffering=0) as file:
            file.seek(-1, os.SEEK_END)
            file.write(b"\1")


class Log:
    """The slots are mapped memory, so that entering a call costs no system call."""

    def __init__(self, folder: str, *, is_main: bool) -> None:
        self.folder = folder
        self.is_main = is_main
        rank = os.environ.get("RANK", "")
        self.rank = int(rank) if rank.isdecimal() else None
        self._owns_faulthandler = False
        self._open()

    def forked(self) -> None:
        self.is_main = False
        self._open()

    def _open(self) -> None:
        descriptor, path = tempfile.mkstemp(watch_log.SLOTS, f"{os.getpid()}-", self.folder)
        self.stem = path.removesuffix(watch_log.SLOTS)
        with open(descriptor, "w+b") as file:
            file.write(bytes(SLOT_COUNT * SLOT.size + 1))
            file.flush()
            self._memory = mmap.mmap(file.fileno(), 0)
        self._offsets: dict[int, int] = {}
        self._writes = itertools.count(1)
        self._lock = threading.RLock()
        self.write(watch_log.Began(os.getpid(), self.is_main, self.rank))
        if self._owns_faulthandler:
            self._keep_fatal_signals()

    def note_fatal_signals(self) -> None:
        """A child's signal is known only to its parent, so the child leaves a note of it."""
        if not faulthandler.is_enabled():
            self._owns_faulthandler = True
            self._keep_fatal_signals()

    def note_crash_of(self, pid: int, signal_name: str) -> None:
        for slots in glob.glob(f"{glob.escape(self.folder)}/{pid}-*{watch_log.SLOTS}"):
            with open(slots.removesuffix(watch_log.SLOTS) + watch_log.FATAL, "a") as file:
                file.write(signal_name + "\n")

    def _keep_fatal_signals(self) -> None:
        faulthandler.enable(os.open(self.stem + watch_log.FATAL, os.O_WRONLY | os.O_CREAT), False)

    def write(self, entry: object) -> None:
        # The file is opened each time, since a script may close descriptors that it does not know.
        try:
            with self._lock, open(self.stem + watch_log.LOG, "ab") as file:
                file.write(wire.dumps(entry))
        except OSError:  # A full disk cuts the log short, and not the user's program.
            self._memory[-1] = 1

    def doing(self, activity: Activity, number: int = 0, thread: int | None = None) -> None:
        offsets, thread = self._offsets, thread or threading.get_ident()
        offset = offsets.setdefault(thread, len(offsets) % SLOT_COUNT * SLOT.size)
        SLOT.pack_into(self._memory, offset, next(self._writes), activity, number)
