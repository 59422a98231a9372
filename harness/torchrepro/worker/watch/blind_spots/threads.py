"""Putting the modes on in the program's other threads: each thread has stacks of its own."""

from __future__ import annotations

import concurrent.futures.thread
import contextlib
import ctypes
import sys
import threading
from collections.abc import Sequence
from types import FrameType
from typing import Any

from torchrepro.shared.calls.reasons import Reason
from torchrepro.worker.watch import modes, places
from torchrepro.worker.watch.calls import NotSeen
from torchrepro.worker.watch.patches import Patches
from torchrepro.worker.watch.regions import Regions

__tracebackhide__ = True

_PendingCall = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
_pending: list[Any] = []
"""Python may call one after the watch has ended."""
_importer = threading.local()


def follow(
    undo: contextlib.ExitStack,
    regions: Regions,
    ours: Sequence[Any],
    not_seen: NotSeen,
    *,
    is_block: bool,
) -> None:
    def adopt(_: object = None) -> int:
        modes.put_on(ours)
        regions.thread.has_modes = True
        return 0

    def run_with_modes(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if regions.thread.has_modes:
            return original(*args, **kwargs)
        adopt()
        try:
            return original(*args, **kwargs)
        finally:
            regions.thread.has_modes = False
            modes.take_off()

    patch = Patches(undo)
    patch.around(threading.Thread, "_bootstrap_inner", run_with_modes)
    patch.around(concurrent.futures.thread._WorkItem, "run", run_with_modes)
    followed = {threading.current_thread()}
    if not is_block and threading.main_thread() not in followed:
        # Python runs a pending call in the main thread, before that thread's next line.
        _pending.append(_PendingCall(adopt))
        ctypes.pythonapi.Py_AddPendingCall(_pending[-1], None)
        followed.add(threading.main_thread())
    frames = sys._current_frames()
    for thread in set(threading.enumerate()) - followed:
        if found := _work_of(frames.get(thread.ident or 0)):
            undo.callback(_name_if_it_knows_torch, not_seen, *found)
    adopt()
    if not is_block and threading.current_thread() is not threading.main_thread():
        _importer.end = _ThreadEnd()


class _ThreadEnd:
    """Takes the modes off as Python clears its thread's variables.

    torch would free them later, through a thread state that Python has deleted by then.
    """

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def __del__(self) -> None:
        if threading.get_ident() == self._thread:  # A fork clears those of every other thread.
            modes.take_off()


def _work_of(frame: FrameType | None) -> tuple[places.Line, dict[str, Any] | None] | None:
    """The line that an older thread is at, with its globals. A library's own thread has none."""
    while frame is not None:
        line = (frame.f_code.co_filename, frame.f_lineno)
        if frame.f_globals.get("__name__") == "multiprocessing.pool":
            return (line, None) if frame.f_code.co_name == "worker" else None
        if places.is_users(line[0]):
            return line, frame.f_globals
        frame = frame.f_back
    return None


def _name_if_it_knows_torch(
    not_seen: NotSeen, line: places.Line, names: dict[str, Any] | None
) -> None:
    if names is None or any(map(_knows_torch, list(names.values()))):
        not_seen("thread", Reason.UNWATCHED_THREAD, line=line)


def _knows_torch(value: Any) -> bool:
    if type(value) is type(sys):
        return value.__name__.partition(".")[0] == "torch" or "torch" in vars(value)
    return type(value) is type(_knows_torch) and "torch" in value.__globals__
