"""Counting a program's steps."""

from __future__ import annotations

import weakref
from typing import Any


class StepsDone(SystemExit):
    """Leaves a block quietly. A training loop's own `except Exception` lets it through."""


class Steps:
    """A step is a step of every optimizer; with none, a `backward()`; else a model's forward."""

    def __init__(self) -> None:
        self._optimizers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.updates = self._backwards = self._forwards = 0

    @property
    def taken(self) -> int:
        counts = list(self._optimizers.values())
        if not counts:
            return self._backwards or self._forwards
        # One optimizer may never step, so another that is a step ahead counts too.
        return max(min(counts), max(counts) - 1)

    @property
    def trains(self) -> bool:
        return bool(self._optimizers or self._backwards)

    @property
    def has_optimizer(self) -> bool:
        return bool(self._optimizers)

    def weights_by_optimizer(self) -> list[list[Any]]:
        groups = (each.param_groups for each in list(self._optimizers))
        return [[each for group in own for each in group["params"]] for own in groups]

    def trained(self) -> set[int]:
        """The ids of the weights that any optimizer has."""
        return {id(each) for own in self.weights_by_optimizer() for each in own}

    def made(self, optimizer: Any) -> None:
        self._optimizers.setdefault(optimizer, 0)

    def updated(self, optimizer: Any) -> None:
        self._optimizers[optimizer] = self._optimizers.get(optimizer, 0) + 1
        self.updates += 1

    def went_backward(self) -> None:
        self._backwards += 1

    def inferred(self) -> None:
        self._forwards += 1
