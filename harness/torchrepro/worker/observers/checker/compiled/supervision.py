"""Stopping Python code before it does anything that cannot be undone, such as writing to a file.

Python tells a profile function of each call before it is made, and drops the call if that raises.
"""

from __future__ import annotations

import builtins
import codecs
import contextlib
import io
import linecache
import logging
import os
import random
import sys
import threading
import tokenize
import traceback
import types
import warnings
from collections.abc import Callable
from typing import Any, NoReturn
from unittest import mock

import torch

from torchrepro.worker.observers.checker.compiled.reachable import Reachable
from torchrepro.worker.observers.checker.objects import HARMLESS_PACKAGES
from torchrepro.worker.watch import places
from torchrepro.worker.watch.callers import PACKAGE

_TORCH = os.path.dirname(torch.__file__) + os.sep
_TRUSTED = (_TORCH, linecache.__file__, tokenize.__file__, "<frozen codecs", codecs.__file__)
"""torch reads source files for its stack traces."""
_CHECKPOINTS = os.path.join(_TORCH, "utils", "checkpoint.py")
_COMMUNICATES = tuple(
    _TORCH + os.path.join(*each)
    for each in (("nn", "parallel"), ("distributed", "fsdp"), ("distributed", "_composable"))
)
_REFUSED_CODE = {
    threading.Thread.start.__code__: "starts a thread",
    torch.save.__code__: "saves a file",
    torch.load.__code__: "loads a file",
}
_IS_EXPORTING = getattr(getattr(torch.compiler, "is_exporting", None), "__code__", None)
_ACTS = frozenset(("open", "input", "breakpoint", "now", "today", "utcnow", "settrace", "seed"))
_TELLS_TWINS_APART = frozenset(("data_ptr", "untyped_storage"))
_READS = frozenset(("tolist", "numpy"))
_ONLY_LOOKS = frozenset(("fspath", "stat", "lstat", "getcwd", "getpid", "_path_normpath"))


class Supervisor:
    def __init__(
        self,
        state: Reachable,
        refuse: Callable[[str], NoReturn],
        read: Callable[[torch.Tensor, bool], None],
        was_exported: bool,
    ) -> None:
        """`read` gets each tensor that Python reads with no operator, and whether it may write."""
        self.calls = 0
        """How often code of the user's or of a library has been entered."""
        self.asks_for_the_compiler = self.asks_for_ids = self.has_a_checkpoint = False
        self._state, self._refuse, self._read = state, refuse, read
        self._was_exported = was_exported
        self._known: dict[int, tuple[types.CodeType, bool]] = {}
        self._importing: types.FrameType | None = None

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Inside `flags.uncompiled`. Code that asks is told that it is being compiled."""
        self._compiles = torch.compile.__code__
        questions = (torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling)
        with contextlib.ExitStack() as undo:
            # transformers gives loggers a `warning_once`, whose cache must not learn of this run.
            once = [k for k, v in vars(logging.Logger).items() if hasattr(v, "cache_info")]
            for owner, name in [
                (builtins, "print"),
                *((logging.Logger, e) for e in ("_log", *once)),
            ]:
                undo.enter_context(mock.patch.object(owner, name, self._muted(vars(owner)[name])))
            for each in questions:
                undo.callback(setattr, each, "__code__", each.__code__)
                each.__code__ = _is_compiling.__code__
            sys.setprofile(self._notice)
            try:
                return function(*args, **kwargs)
            finally:
                sys.setprofile(None)

    def _muted(self, original: Any) -> Any:
        thread = threading.get_ident()

        def muted(*args: Any, **kwargs: Any) -> None:
            if threading.get_ident() != thread or isinstance(kwargs.get("file"), io.StringIO):
                original(*args, **kwargs)
            else:
                self._speak()

        return muted

    def _speak(self) -> None:
        """What is said inside a cached function would never be said again."""
        stack = traceback.walk_stack(sys._getframe())
        if any(frame.f_code in self._state.cached_code for frame, _ in stack):
            self._refuse("fills a cache")

    def _notice(self, frame: types.FrameType, event: str, function: Any) -> None:
        if self._importing:
            if event == "return" and frame is self._importing:
                self._importing = None
            elif event == "call" and frame.f_code.co_name == "<module>":
                self._meet(frame)
        elif event == "call":
            known = self._known.get(id(frame.f_code))
            self.calls += known[1] if known else self._meet(frame)
        elif event == "c_call" and not frame.f_code.co_filename.startswith(PACKAGE):
            self._check(function, frame.f_code.co_filename)

    def _meet(self, frame: types.FrameType) -> bool:
        """Whether its code is the user's or a library's."""
        code, file = frame.f_code, frame.f_code.co_filename
        home = frame.f_globals.get("__file__") if file.startswith("<string") else None
        is_own = not places.is_frameworks(home or file)  # A dataclass's methods have no file.
        if file.startswith("<frozen importlib"):
            self._importing = frame
        elif code.co_name == "<module>" and self._importing:
            if is_own and not _is_torchs(self._importing.f_back):
                self._refuse("imports a module")
        elif code is _is_compiling.__code__ or code is self._compiles:
            if not _is_torchs(frame.f_back):
                self.asks_for_the_compiler = True
                if code is self._compiles:  # It might keep what it gets, which is not compiled.
                    self._refuse("calls torch.compile")
        elif code is _IS_EXPORTING:
            if self._was_exported and not _is_torchs(frame.f_back):
                self._refuse("asks whether it is exported")
        elif code in _REFUSED_CODE or file.startswith(_COMMUNICATES):
            self._refuse(_REFUSED_CODE.get(code, "may communicate"))
        elif code in self._state.cached_code and places.is_users(file):
            self._refuse("fills a cache")
        else:
            self.has_a_checkpoint |= file == _CHECKPOINTS
            self._known[id(code)] = (code, is_own)
            if is_own:
                core = torch._C
                with (
                    core.DisableTorchFunction(),
                    core._DisableTorchDispatch(),
                    core._DisableFuncTorch(),
                ):
                    self._state.enter(code, frame.f_globals)
        return is_own

    def _check(self, function: Any, file: str) -> None:
        name, owner = function.__name__, getattr(function, "__self__", None)
        if name in _READS and isinstance(owner, torch.Tensor):
            self._read(owner, name == "numpy")
        if function is warnings.warn:
            self._speak()
        if file.startswith(_TRUSTED):
            return
        package = (getattr(function, "__module__", None) or "builtins").partition(".")[0]
        is_a_file = isinstance(owner, io.IOBase) and not isinstance(owner, io.StringIO)
        is_foreign = package not in HARMLESS_PACKAGES and name not in _ONLY_LOOKS
        if name in _ACTS or is_a_file or is_foreign or isinstance(owner, random.SystemRandom):
            self._refuse(f"calls {name}")
        if name in _TELLS_TWINS_APART and not places.is_frameworks(file):
            self._refuse(f"calls {name}")
        self.asks_for_ids |= function is id and not places.is_frameworks(file)


def _is_torchs(frame: types.FrameType | None) -> bool:
    while frame and frame.f_code.co_name in ("is_compiling", "import_module"):
        frame = frame.f_back
    return frame is None or places.is_frameworks(frame.f_code.co_filename)


def _is_compiling() -> bool:
    """torch's own code must take its eager path. This runs with the globals of torch's function."""
    import sys

    frame: Any = sys._getframe(1)
    while frame.f_code.co_name == "is_compiling":
        frame = frame.f_back
    return not frame.f_globals.get("__name__", "").startswith(("torch.", "torchrepro."))
