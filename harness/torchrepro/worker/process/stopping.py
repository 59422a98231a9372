"""Ending a whole program at once, so that none of its code saves a model that has barely begun."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
from typing import NoReturn

from torchrepro.shared.logs import watch_log
from torchrepro.worker.watch.log import Log

_LONGEST_WAIT_S = 60.0
"""For the other ranks, which may have a first step's checks to finish."""
_MARK = "stopped-"


def failed_tests() -> int:
    """In a pytest session, which will not come to its summary."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_name != "pytest_runtestloop":
        frame = frame.f_back
    return int(getattr(frame.f_locals.get("session"), "testsfailed", 0))


def is_loading_data() -> bool:
    """A `DataLoader`'s worker may run a model of its own, whose calls are no steps."""
    data = sys.modules.get("torch.utils.data")
    return bool(data and data.get_worker_info())


def end_all(log: Log) -> NoReturn:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
    with contextlib.suppress(OSError):
        _wait_for_the_other_ranks(log.folder)
    pids = map(int, filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else ()))
    others = [pid for pid in pids if pid != os.getpid() and is_of_the_program(pid, log.folder)]
    for pid in others:
        log.write(watch_log.Dismissed(pid))
    # All are halted first, since a parent would react to the end of its child.
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in others:
            with contextlib.suppress(OSError):
                os.kill(pid, number)
    os._exit(0)


def _wait_for_the_other_ranks(folder: str) -> None:
    group = sys.modules.get("torch.distributed")
    ranks = (
        group.get_world_size() if group and group.is_available() and group.is_initialized() else 1
    )
    ranks = min(ranks, int(os.environ.get("LOCAL_WORLD_SIZE") or ranks))
    os.symlink(".", os.path.join(folder, f"{_MARK}{os.getpid()}"))
    deadline = time.monotonic() + _LONGEST_WAIT_S
    while time.monotonic() < deadline:
        if sum(name.startswith(_MARK) for name in os.listdir(folder)) >= ranks:
            return
        time.sleep(0.02)


def is_of_the_program(pid: int, folder: str) -> bool:
    """Whether it was started with this run's folder, which is unique, among its variables."""
    mark = os.fsencode(f"{watch_log.FOLDER_VARIABLE}={folder}")
    with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
        return mark in file.read().split(b"\0")
    return False
