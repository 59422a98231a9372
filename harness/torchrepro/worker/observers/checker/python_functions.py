"""Showing the checker those of torch's Python functions that are no operators to any mode."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from torchrepro.worker.judge.oracles.formulas.nested import CONSTRUCTORS
from torchrepro.worker.watch import imports, modes
from torchrepro.worker.watch.observer import LiveCall, Proceed
from torchrepro.worker.watch.patches import Patches
from torchrepro.worker.watch.watch import Watch

__tracebackhide__ = True

Handler = Callable[[LiveCall, Proceed], Any]

_SHARDED = "torch.distributed.tensor"


class PythonFunctions:
    def __init__(self, watch: Watch, constructor: Handler, redistribute: Handler) -> None:
        self._watch, self._undo = watch, contextlib.ExitStack()
        for name in CONSTRUCTORS:
            self._show(torch.nested, name, constructor)

        def show_shards() -> None:
            self._show(
                getattr(sys.modules[_SHARDED], "DTensor", None), "redistribute", redistribute
            )

        self._undo.callback(imports.after_import(_SHARDED, show_shards))

    def close(self) -> None:
        self._undo.close()

    def _show(self, owner: Any, name: str, handler: Handler) -> None:
        def around(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            proceed, regions = functools.partial(original, *args, **kwargs), self._watch.regions
            if modes.is_tracing() or regions.thread.is_unseen or regions.is_profiled:
                return proceed()
            return handler(LiveCall(function, args, kwargs, self._watch.place), proceed)

        if (function := getattr(owner, name, None)) is not None:
            Patches(self._undo).around(owner, name, around)
