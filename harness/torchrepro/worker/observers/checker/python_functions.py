"""Showing the checker those of torch's Python functions that are no operators to any mode."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from torchrepro.worker.judge.densities import METHODS
from torchrepro.worker.judge.oracles.formulas.nested import CONSTRUCTORS
from torchrepro.worker.watch import imports, modes
from torchrepro.worker.watch.observer import LiveCall, Proceed
from torchrepro.worker.watch.patches import Patches, detoured
from torchrepro.worker.watch.watch import Watch

__tracebackhide__ = True

Handler = Callable[[LiveCall, Proceed], Any]

_SHARDED = "torch.distributed.tensor"


class PythonFunctions:
    def __init__(
        self, watch: Watch, constructor: Handler, redistribute: Handler, density: Handler
    ) -> None:
        self._watch, self._undo = watch, contextlib.ExitStack()
        for name in CONSTRUCTORS:
            self._show(torch.nested, name, constructor)
        for home in (torch.distributions, torch.distributions.kl):
            self._show(home, "kl_divergence", density)
        for family in vars(torch.distributions).values():
            for name in vars(family).keys() & METHODS if isinstance(family, type) else ():
                self._show(family, name, density)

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

        if type(function := getattr(owner, name, None)) is property:
            function = function.fget
            self._undo.enter_context(
                mock.patch.object(owner, name, property(detoured(function, around)))
            )
        elif function is not None and not isinstance(function, property):
            Patches(self._undo).around(owner, name, around)
