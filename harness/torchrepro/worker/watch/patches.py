"""Replacing torch's methods for as long as a watch lasts."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import types
from collections.abc import Callable, Container
from typing import Any
from unittest import mock

import torch

from torchrepro.worker.watch import callers, guard, places

__tracebackhide__ = True

Around = Callable[..., Any]

is_compiling: Callable[[], bool] = getattr(
    getattr(torch, "compiler", None), "is_dynamo_compiling", bool
)


class _Thread(threading.local):
    depth = 0
    """How many compiled functions it is inside."""
    is_in_a_graph = False
    """Whether it is compiling one, or running one."""
    quiet_layers: Container[int] = frozenset()
    """The ids of the layers whose calls pass straight through."""


thread = _Thread()


class Patches:
    def __init__(self, undo: contextlib.ExitStack) -> None:
        self._undo = undo

    def around(self, owner: Any, name: str, around: Around, **how: Any) -> None:
        self.replace(owner, name, lambda original: detoured(original, around, **how))

    def replace(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        original = getattr(owner, name)
        stand_in = functools.wraps(original)(make(original))
        self._undo.enter_context(mock.patch.object(owner, name, stand_in))


def detoured(
    original: Any,
    around: Around,
    *,
    is_of_layers: bool = False,
    passes: Callable[[Any], object] | None = None,
) -> Any:
    """The program's calls go to `around(original, ...)`, under the guard.

    Those in a compiled graph do not, nor a layer's between graphs, which the compiler may take up.
    Nor do those whose arguments `passes` accepts, which saves a quiet step the guard.
    """
    name = getattr(original, "__name__", "a call")
    latest = [callers.directly]  # All layers are called from one line of torch's.

    def detour(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or (thread.depth and (is_of_layers or thread.is_in_a_graph)):
            return original(*args, **kwargs)
        if thread.depth:  # The compiler would take in the watch's own frames.
            hook = torch._C._dynamo.eval_frame.set_eval_frame(None)
            try:
                run = functools.partial(_with_the_compiler, hook, original)
                return guard.guarded(name, around, run, *args, **kwargs)
            finally:
                torch._C._dynamo.eval_frame.set_eval_frame(hook)
        try:
            if is_of_layers and id(args[0]) in thread.quiet_layers:
                return latest[0](original, args, kwargs)
            latest[0] = callers.like(sys._getframe().f_back)
            if passes and passes(args):
                return latest[0](original, args, kwargs)
            run = functools.partial(_through, latest[0], original)
            return guard.guarded(name, around, run, *args, **kwargs)
        except Exception as error:
            places.hide_own_frames(error)
            raise

    return detour


def _through(caller: callers.Caller, run: Any, /, *args: Any, **kwargs: Any) -> Any:
    return caller(run, args, kwargs)


def _with_the_compiler(hook: Any, run: Any, /, *args: Any, **kwargs: Any) -> Any:
    torch._C._dynamo.eval_frame.set_eval_frame(hook)
    try:
        return run(*args, **kwargs)
    finally:
        torch._C._dynamo.eval_frame.set_eval_frame(None)


DETOUR_CODE = detoured(None, print).__code__


def is_detour(function: Any) -> bool:
    return getattr(function, "__code__", None) is DETOUR_CODE


def without_detour(function: Any) -> Any:
    if isinstance(function, types.MethodType) and is_detour(function.__func__):
        return types.MethodType(function.__func__.__wrapped__, function.__self__)  # type: ignore[attr-defined]
    return function
