"""Making a call from frames that look like its real callers'. It needs no torch.

A warning belongs to the module and line of a frame above it. Those decide which filter applies,
what is printed, and whether it has been shown before.
"""

from __future__ import annotations

import functools
import os
import sys
import weakref
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any

import torchrepro

__tracebackhide__ = True

PACKAGE = os.path.dirname(torchrepro.__file__) + os.sep
Caller = Callable[[Any, Any, Any], Any]
"""It takes a function, its arguments and its keywords."""

_callers: dict[tuple[int, int, int], tuple[Caller, weakref.ref[CodeType]]] = {}

# It must be one line, as only the number of its first line is replaced.
directly: Caller = lambda run, args, kwargs, __tracebackhide__=True: run(*args, **kwargs)  # type: ignore[misc]  # noqa: E731


def like(frame: FrameType | None, depth: int = 1) -> Caller:
    """A caller that stands in for `frame`, and for `depth` frames in all."""
    if frame is None:
        return directly
    code = frame.f_code
    key = (id(code), frame.f_lasti, depth)  # Hashing a code object walks all its constants.
    if key not in _callers:
        own = directly.__code__.replace(
            co_filename=code.co_filename, co_name=code.co_name, co_firstlineno=frame.f_lineno or 0
        )
        caller: Caller = FunctionType(own, frame.f_globals, None, (True,))
        if depth > 1:
            outer = [like(each) for each in _frames(frame.f_back, depth - 1)]
            caller = functools.partial(_through, [caller, *outer])
        _callers[key] = (caller, weakref.ref(code, functools.partial(_callers.pop, key)))
    return _callers[key][0]


def forget() -> None:
    """Each holds the globals of a module of the program's."""
    _callers.clear()


def of_the_watch() -> Caller:
    """The same object whenever the same line of the program has entered the watch."""
    return like(next(iter(_frames(sys._getframe(), 1)), None))


def is_stand_in(code: CodeType) -> bool:
    return code.co_varnames == directly.__code__.co_varnames


def _frames(frame: FrameType | None, count: int) -> list[FrameType]:
    """The watch's own are left out, as the program would not have had them."""
    found: list[FrameType] = []
    while frame is not None and len(found) < count:
        if not (frame.f_code.co_filename.startswith(PACKAGE) or is_stand_in(frame.f_code)):
            found.append(frame)
        frame = frame.f_back
    return found


def _through(callers: list[Caller], run: Any, args: Any, kwargs: Any) -> Any:
    """The innermost is first. Each calls the next directly, with no other frame between them."""
    for caller in callers:
        run, args, kwargs = caller, (run, args, kwargs), {}
    return run(*args)
