"""Results of a bare launch that should have had a gradient, and the backward pass that lacks it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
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


@dataclass
class _Cut:
    storage: StorageWeakRef
    root: int
    keeper: Any
    """While this lives, no other tensor has the root's address."""
    report: Report


class Cuts:
    """A result that is only logged, or is detached, was not meant to have a gradient.

    Its views have the same root, while `detach()` and `.data` give its memory a new one.
    """

    def __init__(self) -> None:
        self._cut: dict[int, _Cut] = {}

    def __bool__(self) -> bool:
        return bool(self._cut)

    def add(self, tensors: Iterable[torch.Tensor], report: Report) -> None:
        self._cut = {k: v for k, v in self._cut.items() if not v.storage.expired()}
        for each in tensors:
            if is_plain(each) and each.is_floating_point():
                weak, root = StorageWeakRef(storages.of(each)), _root(each)
                keeper = torch._C._WeakTensorRef(root)  # type: ignore[attr-defined]
                self._cut[weak.cdata] = _Cut(weak, root._cdata, keeper, report)

    def function(self, call: LiveCall, result: Any) -> None:
        given = ((e, self._in_memory_of(e)) for e in tensors_in((call.args, call.kwargs)))
        live = [cut for each, cut in given if cut and cut.root == _root(each)._cdata]
        if live and torch.is_grad_enabled():
            made = [each for each in nodes.of(result) if each is not None]
            user = f"{call.name} at {call.place().line}"
            for node in made:
                node.register_prehook(nodes.hook(call.name, _ran, live[0].report, user))
            new = [each for each in tensors_in(result) if not self._in_memory_of(each)]
            self.add(() if made else new, live[0].report)

    def _in_memory_of(self, tensor: torch.Tensor) -> _Cut | None:
        return self._cut.get(storages.identity(tensor)) if is_plain(tensor) else None


def _root(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def _ran(report: Report, user: str, gradients: Any) -> None:
    report(user)
