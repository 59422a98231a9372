"""When a capture has seen enough: after so many steps, or so many seconds."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch


class LimitReached(BaseException):
    """This is no Exception, so that a training loop's own `except Exception` lets it through."""


class StepLimit:
    """A step is a step of every optimizer; with none, a `backward()`; else a model's forward."""

    def __init__(self, steps: int | None, seconds: float | None) -> None:
        self._steps = steps
        self._seconds = seconds
        self._started = time.monotonic()
        self._optimizers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._backwards = self._forwards = self._calls = self._depth = 0

    def watch(self, undo: contextlib.ExitStack) -> None:
        def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
            original = getattr(owner, name)
            undo.callback(setattr, owner, name, original)
            wrapper = functools.wraps(original)(lambda *a, **k: around(original, *a, **k))
            setattr(owner, name, wrapper)

        if self._steps is None:
            return
        from torch.optim.optimizer import Optimizer

        wrap(torch.autograd, "backward", self._backward)
        wrap(torch.nn.Module, "__call__", self._forward)
        with contextlib.suppress(ImportError):  # Before torch 2.0, backward() is the step.
            from torch.optim.optimizer import register_optimizer_step_post_hook

            undo.callback(register_optimizer_step_post_hook(self._stepped).remove)
            wrap(Optimizer, "__init__", self._made_optimizer)

    def reached(self) -> str | None:
        """The recorder asks before each call, so that the last step prints all its output."""
        self._calls += 1
        if self._seconds is not None and time.monotonic() - self._started >= self._seconds:
            return f"{self._seconds:g} s"
        if self._steps is None or threading.current_thread() is not threading.main_thread():
            return None
        counts = list(self._optimizers.values())
        # One optimizer may never step, so another that is a step ahead ends it too.
        taken = max(min(counts), max(counts) - 1) if counts else self._backwards or self._forwards
        if taken >= self._steps:
            return "1 step" if self._steps == 1 else f"{self._steps} steps"
        return None

    def _made_optimizer(self, original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._optimizers[optimizer] = 0

    def _stepped(self, optimizer: Any, *_: Any) -> None:
        self._optimizers[optimizer] = self._optimizers.get(optimizer, 0) + 1

    def _backward(self, original: Any, /, *args: Any, **kwargs: Any) -> None:
        self._depth += 1  # Checkpointing runs forward and backward again inside.
        try:
            original(*args, **kwargs)
        finally:
            self._depth -= 1
        if not self._depth:
            self._backwards += 1

    def _forward(self, original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(getattr(torch, "compiler", None), "is_compiling", bool)():
            return original(module, *args, **kwargs)
        before = self._calls
        self._depth += 1
        try:
            return original(module, *args, **kwargs)
        finally:
            self._depth -= 1
            trains = torch.is_grad_enabled() and module.training
            if not self._depth and self._calls > before and not trains:
                self._forwards += 1
