"""Which call of the program this is, in a way that holds on both stacks."""

from __future__ import annotations

import collections
import inspect
import multiprocessing
import os
import sys
import threading
from types import FrameType
from typing import NamedTuple

import torch

import torchrepro
from torchrepro.worker.observers.following import store
from torchrepro.worker.watch import places

_TORCH = os.path.dirname(torch.__file__) + os.sep
_WRAPPERS = (
    os.path.dirname(torchrepro.__file__) + os.sep,
    *(
        _TORCH + name
        for name in ("overrides.py", "_tensor.py", "functional.py", "_jit_internal.py")
    ),
    *(_TORCH + name for name in ("nn/functional.py", "utils/_device.py")),
)
# These reach one result by other steps in each release, so only that result is compared.
_ALGORITHMS = (_TORCH + "optim" + os.sep, _TORCH + "nn/init.py")
_POOLS = ("multiprocessing.pool", "concurrent.futures.process", "loky.process_executor")


class SourceLocation(NamedTuple):
    line: tuple[object, ...]
    """The user's line that it is under."""
    caller: tuple[str, str] | None
    """The library's file and function that made it. None if the user's line did."""
    is_in_algorithm: bool


def current() -> SourceLocation:
    caller: FrameType = sys._getframe(1)
    while caller.f_back and _is_wrapper(caller):
        caller = caller.f_back
    own: FrameType | None = caller
    while own and not places.is_users(own.f_code.co_filename):
        own = own.f_back
    line = (os.path.basename(own.f_code.co_filename), own.f_lineno) if own else ()
    file = caller.f_code.co_filename
    return SourceLocation(
        line,
        None if own is caller else (os.path.basename(file), caller.f_code.co_name),
        file.startswith(_ALGORITHMS),
    )


def is_autograds_thread() -> bool:
    """Python knows the threads that it did not start as dummies."""
    return isinstance(threading.current_thread(), threading._DummyThread)


def is_unordered() -> bool:
    """Whether this is a thread or a pool's worker, whose share of the work is left to chance."""
    if threading.current_thread() is not threading.main_thread() and not is_autograds_thread():
        return True
    target = getattr(multiprocessing.current_process(), "_target", None)
    return str(getattr(target, "__module__", "")).endswith(_POOLS)


def is_users_layer(layer: torch.nn.Module) -> bool:
    code = getattr(inspect.unwrap(inspect.getattr_static(type(layer), "forward")), "__code__", None)
    return code is not None and places.is_users(code.co_filename)


def _is_wrapper(frame: FrameType) -> bool:
    code = frame.f_code
    return code.co_filename.startswith(_WRAPPERS) or code.co_name == "_wrapped_call_impl"


class Keys:
    """Counts afresh in each step and test, so that what one stack lacks shifts little else."""

    def __init__(self) -> None:
        self._seen: collections.Counter[str] = collections.Counter()
        self._test, self._first_step, self._step = "", 0, 0
        self._period = "0"

    def period(self, step: int) -> str:
        test = os.environ.get("PYTEST_CURRENT_TEST", "")
        if (test, step) != (self._test, self._step):
            if test != self._test:
                self._first_step = step
            self._test, self._step = test, step
            self._period = f"{store.digest(test)}-{step - self._first_step}"
        return self._period

    def next(self, step: int, *identity: object) -> str:
        stem = f"{self.period(step)}.{store.digest(identity)}"
        self._seen[stem] += 1
        return f"{stem}.{self._seen[stem]}"


class UnorderedKeys(Keys):
    """Counts over all threads and workers, and through all steps."""

    def __init__(self, folder: str, run: str) -> None:
        self._folder, self._run = folder, run

    def period(self, step: int) -> str:
        return "0"

    def next(self, step: int, *identity: object) -> str:
        stem = f"0.{store.digest(identity)}"
        return f"{stem}.{store.count(self._folder, self._run, stem)}"


def period_of(key: str) -> str:
    return key.partition(".")[0]
