"""The border between the watch's own work and the program's. It needs no torch.

Every entry into the watch passes `guarded`. Whatever goes wrong inside, the program's call runs
once, and the program gets its result or its exception. The program's signal handlers wait outside.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

__tracebackhide__ = True


class _Thread(threading.local):
    is_busy = False
    """Whether the watch's own code is running, and not the program's."""
    busy_s = 0.0
    since = 0.0
    cover: Any = None
    replays = 0
    """How often the watch's own work has entered the program's code again."""

    def __init__(self) -> None:
        self.held_back: list[Callable[[], None]] = []


class _Owner:
    def __init__(self) -> None:
        self.report: Callable[[str, Exception], None] = lambda name, error: None
        self.cover: Callable[[], Any] = contextlib.nullcontext


thread = _Thread()
_owner = _Owner()


@contextlib.contextmanager
def reporting(report: Callable[[str, Exception], None], cover: Callable[[], Any]) -> Iterator[None]:
    """`report` is told of each fault, and the watch's own code runs inside a `cover()`."""
    before = _owner.report, _owner.cover
    _owner.report, _owner.cover = report, cover
    try:
        yield
    finally:
        _owner.report, _owner.cover = before


def guarded(
    name: str, work: Callable[..., Any], run: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """`work(proceed, *args, **kwargs)`, where `proceed` stands for `run`, the program's call."""
    if thread.is_busy:
        return run(*args, **kwargs)
    turn = _Turn(run)
    _enter()
    try:
        try:
            return work(turn.proceed, *args, **kwargs)
        except Exception as error:
            if error is turn.error or _is_the_devices(error):
                raise
            with contextlib.suppress(Exception):
                _owner.report(name, error)
        if turn.error is not None:
            raise turn.error
        return turn.results[0] if turn.results else turn.proceed(*args, **kwargs)
    finally:
        turn.error = None  # Its traceback holds the tensors of a step that ran out of memory.
        _leave()


def attempt(name: str, work: Callable[..., Any], *args: Any) -> Any:
    """Work that has no call of the program's in it. It gives None if it fails."""
    if thread.is_busy:
        return work(*args)
    return guarded(name, lambda _: work(*args), lambda: None)


@contextlib.contextmanager
def as_the_program() -> Iterator[None]:
    """Within the watch's own work: calls are shown again."""
    thread.replays += 1
    _leave()
    try:
        yield
    finally:
        _enter()
        thread.replays -= 1


def would_catch(frame: FrameType | None) -> bool:
    """Whether an error that is raised now, in this frame, would be taken for the watch's own."""
    is_entering = frame is not None and frame.f_code is _enter.__code__
    return thread.is_busy or is_entering or bool(thread.replays)


def release_signals() -> None:
    while thread.held_back and not thread.replays:
        thread.held_back.pop(0)()


class _Turn:
    def __init__(self, run: Callable[..., Any]) -> None:
        self._run = run
        self.results: list[Any] = []
        self.error: BaseException | None = None

    def proceed(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            _leave()
            self.results.append(self._run(*args, **kwargs))
        except BaseException as error:
            self.error = error
            raise
        finally:
            _enter()
        return self.results[-1]


def _enter() -> None:
    thread.is_busy, thread.since = True, time.perf_counter()
    thread.cover = _owner.cover()
    thread.cover.__enter__()


def _leave() -> None:
    thread.cover.__exit__(None, None, None)
    thread.busy_s += time.perf_counter() - thread.since
    thread.is_busy = False
    if thread.held_back:
        release_signals()


def _is_the_devices(error: Exception) -> bool:
    """CUDA reports a kernel's fault to whoever asks next, and is of no more use to anyone."""
    text = str(error) if isinstance(error, RuntimeError) else ""
    return text.startswith("CUDA error") and "captur" not in text and "out of memory" not in text
