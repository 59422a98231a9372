"""Results of a bare launch that should have had a gradient, and the backward pass that lacks it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.plain import is_plain
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch import nodes
from torchrepro.worker.watch.observer import LiveCall

Report = Callable[[str], None]
"""It takes the function that uses the result, with its line."""

_DETACHING = (torch.Tensor.detach, torch.detach)


class Cuts:
    """A result that is only logged, or is detached, was not meant to have a gradient."""

    def __init__(self) -> None:
        self._cut: dict[int, tuple[StorageWeakRef, Report]] = {}
        self._detached: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def __bool__(self) -> bool:
        return bool(self._cut)

    def add(self, tensors: Iterable[torch.Tensor], report: Report) -> None:
        self._cut = {k: v for k, v in self._cut.items() if not v[0].expired()}
        for each in tensors:
            if is_plain(each) and each.is_floating_point():
                self._cut[storages.identity(each)] = (StorageWeakRef(storages.of(each)), report)

    def function(self, call: LiveCall, result: Any) -> None:
        given = [e for e in tensors_in((call.args, call.kwargs)) if is_plain(e)]
        given = [each for each in given if storages.identity(each) in self._cut]
        live = [each for each in given if id(each) not in self._detached]
        if given and (not live or any(call.function is each for each in _DETACHING)):
            self._detached.update({id(each): each for each in tensors_in(result)})
        elif live and torch.is_grad_enabled():
            report = self._cut[storages.identity(live[0])][1]
            made = [each for each in nodes.of(result) if each is not None]
            user = f"{call.name} at {call.place().line}"
            for node in made:
                node.register_prehook(nodes.hook(call.name, _ran, report, user))

            self.add(() if made else tensors_in(result), report)


def _ran(report: Report, user: str, gradients: Any) -> None:
    report(user)
