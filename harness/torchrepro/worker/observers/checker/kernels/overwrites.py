"""Tensors that a kernel has overwritten behind autograd's back, and whoever reads them later.

Many kernels do so to save memory, and it harms nothing until the old values are wanted.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from torchrepro.shared.operators.traits import Kind
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.plain import is_plain
from torchrepro.worker.watch import nodes
from torchrepro.worker.watch.watch import Watch

_REPLACING = (Kind.CONSTANT, Kind.MOVE, Kind.CAST, Kind.RANDOM)


class WeakView:
    """A tensor's place in memory, which keeps nothing alive."""

    def __init__(self, tensor: torch.Tensor, part: tuple[slice, ...] = ()) -> None:
        self.storage = StorageWeakRef(storages.of(tensor))
        # `swap_tensors` refuses a parameter that is weakly held.
        self.tensor = (lambda: None) if tensor.is_leaf else weakref.ref(tensor)
        own = tensor.detach()[part] if part else tensor
        self._dtype, self._where = tensor.dtype, (own.storage_offset(), own.shape)
        self.strides = tensor.stride()

    def meets(self, other: torch.Tensor) -> bool:
        """Of a tensor that has the same storage."""
        own = other.new_empty(0, dtype=self._dtype)
        own.set_(storages.of(other), *self._where, self.strides)
        return storages.share_elements(own, other)


def changed_part(before: torch.Tensor, after: torch.Tensor) -> tuple[slice, ...]:
    """The smallest block that holds each changed element. It is empty for the whole tensor."""
    differs = (before != after) & ~(before.isnan() & after.isnan())
    block = []
    for axis, size in enumerate(differs.shape if differs.any() else ()):
        places = differs.movedim(axis, 0).reshape(size, -1).any(1).nonzero()
        block.append(slice(int(places[0]), int(places[-1]) + 1))
    return () if differs[tuple(block)].shape == differs.shape else tuple(block)


@dataclass(eq=False)
class Stale:
    view: WeakView
    report: Callable[[str], None]
    """It takes the reader's name, while that is running."""
    frame: Any = None
    """The call that did it, whose own backward pass knows what the memory holds."""
    born: int | None = None
    """If the new values may be meant, autograd's count of nodes then. Older nodes want the old."""
    needs_gradient: bool = False


class Overwrites:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._stale: dict[int, list[Stale]] = {}
        self._unseen_runs = 0

    def __bool__(self) -> bool:
        return bool(self._stale)

    def add(self, stale: Stale) -> None:
        self._sweep()
        self._stale.setdefault(stale.view.storage.cdata, []).append(stale)

    def holds(self, tensor: torch.Tensor) -> bool:
        return storages.identity(tensor) in self._stale

    def forget(self, tensor: torch.Tensor) -> None:
        self._stale.pop(storages.identity(tensor), None)

    def operator(self, call: OpCall, name: str, frame: Any) -> None:
        traits = call.traits
        if traits.reads_only_shape or not (traits.has_values or traits.gives_number):
            return
        is_replaced = call.kind in _REPLACING or bool(call.operator.outs)
        for each in filter(is_plain, call.written if is_replaced else ()):
            self.forget(each)
        if call.kind not in (Kind.VIEW, Kind.CONSTANT):
            self.read(call.tensors, name, frame)

    def read(self, tensors: Iterable[torch.Tensor], name: str, frame: Any) -> None:
        self._sweep()
        node = nodes.current()
        for tensor in filter(is_plain, tensors):
            found = self._stale.get(storages.identity(tensor), [])
            for each in [e for e in found if frame is None or e.frame is not frame]:
                is_older = node is not None and node._sequence_nr() < (each.born or 0)
                is_itself = each.needs_gradient and each.view.tensor() is tensor
                if (each.born is None or is_older or is_itself) and each.view.meets(tensor):
                    found.remove(each)
                    each.report(name)

    def _sweep(self) -> None:
        """Work that ran unseen may have given any of them new values."""
        if self._watch.regions.unseen_runs != self._unseen_runs:
            self._stale, self._unseen_runs = {}, self._watch.regions.unseen_runs
        self._stale = {
            k: v for k, v in self._stale.items() if v and not v[0].view.storage.expired()
        }
