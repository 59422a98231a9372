"""This process's standard input, given whole to each of several runs."""

from __future__ import annotations

import contextlib
import os
import select
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

_POLL_S = 0.05


class SharedInput:
    """A pipe may never end, so it is read only a little further than a run has asked."""

    def __init__(self, folder: Path) -> None:
        self._spool = folder / "stdin"
        self._spool.touch()
        self._start: int | None = None
        with contextlib.suppress(OSError):
            self._start = os.lseek(0, 0, os.SEEK_CUR)

    @contextlib.contextmanager
    def from_the_start(self) -> Iterator[int]:
        """A descriptor for one run. Nobody could type into the runs that show no output."""
        if sys.stdin is None or os.isatty(0):
            yield subprocess.DEVNULL
        elif self._start is not None:
            os.lseek(0, self._start, os.SEEK_SET)
            yield 0
        else:
            (reading, writing), has_ended = os.pipe(), threading.Event()
            feeder = threading.Thread(target=self._feed, args=(writing, has_ended))
            feeder.start()
            try:
                yield reading
            finally:
                has_ended.set()
                feeder.join()
                os.close(reading)

    def _feed(self, descriptor: int, has_ended: threading.Event) -> None:
        sent = 0
        with open(descriptor, "wb", 0) as pipe, open(self._spool, "a+b", 0) as spool:
            while not has_ended.is_set():
                # A pipe that is ready takes this many bytes without blocking.
                if chunk := os.pread(spool.fileno(), select.PIPE_BUF, sent):
                    sent += pipe.write(chunk) if select.select([], [pipe], [], _POLL_S)[1] else 0
                elif select.select([0], [], [], _POLL_S)[0] and not spool.write(
                    os.read(0, 1 << 16)
                ):
                    return
