"""Replacing torch's methods for as long as a watch lasts."""

from __future__ import annotations

import contextlib
import functools
import threading
import types
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

__tracebackhide__ = True

is_compiling: Callable[[], bool] = getattr(
    getattr(torch, "compiler", None), "is_dynamo_compiling", bool
)


class _Compiled(threading.local):
    depth = 0


compiled = _Compiled()
"""How many compiled functions this thread is inside."""


class Patches:
    def __init__(self, undo: contextlib.ExitStack) -> None:
        self._undo = undo

    def around(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Calls go to `around(original, ...)`, except in compiled code, which would take it in."""
        self.replace(owner, name, functools.partial(_detour, around=around))

    def replace(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        original = getattr(owner, name)
        stand_in = functools.wraps(original)(make(original))
        self._undo.enter_context(mock.patch.object(owner, name, stand_in))


def _detour(original: Any, around: Callable[..., Any]) -> Any:
    def detour(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or compiled.depth:
            return original(*args, **kwargs)
        return around(original, *args, **kwargs)

    return detour


DETOUR_CODE = _detour(None, print).__code__


def is_detour(function: Any) -> bool:
    return getattr(function, "__code__", None) is DETOUR_CODE


def without_detour(function: Any) -> Any:
    if isinstance(function, types.MethodType) and is_detour(function.__func__):
        return types.MethodType(function.__func__.__wrapped__, function.__self__)  # type: ignore[attr-defined]
    return function
