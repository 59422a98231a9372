"""A view of a DTensor is a copy if it had to be redistributed, so a write to it reaches no one."""

from __future__ import annotations

from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from torchrepro.shared.calls.kernels import Relation
from torchrepro.shared.operators.traits import Kind
from torchrepro.worker.judge.calls.op_call import OpCall, describe
from torchrepro.worker.observers.checker.registry import Report
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.plain import is_plain
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch.observer import LiveCall, Proceed

__tracebackhide__ = True


class LostWrites:
    """The write is a fault only once the tensor that it was meant for is read."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._copies: dict[int, tuple[StorageWeakRef, StorageWeakRef]] = {}
        """Each copy's memory, with that of its base."""
        self._stale: dict[int, tuple[StorageWeakRef, LiveCall]] = {}

    def wrapped(self, call: LiveCall, proceed: Proceed) -> Any:
        operator, result = describe(call.function), proceed()
        if operator.kind is Kind.VIEW and (base := _memory(call.args[0])) is not None:
            self._copies = {k: v for k, v in self._copies.items() if not v[0].expired()}
            _, root = self._copies.get(base.cdata, (None, base))
            for own in filter(None, map(_memory, tensors_in(result))):
                if own.cdata != base.cdata:
                    self._copies[own.cdata] = (own, root)
        elif self._copies and operator.written:
            written = OpCall.bind(call.function, call.args, call.kwargs).written
            for own in filter(None, map(_memory, written)):
                if own.cdata in self._copies:
                    base = self._copies[own.cdata][1]
                    self._stale[base.cdata] = (base, call.pinned())
        return result

    def operator(self, call: LiveCall) -> None:
        given = tensors_in((call.args, call.kwargs)) if self._stale else ()
        for key in {storages.identity(each) for each in given if is_plain(each)}:
            if key in self._stale and not describe(call.function).traits.reads_only_shape:
                detail = (
                    f"it writes to a copy, so {call.name} at {call.place().line} reads old values"
                )
                self._report(self._stale.pop(key)[1], Relation.SHARDED, detail)


def _memory(tensor: Any) -> StorageWeakRef | None:
    """Of its local shard, which may still be on its way."""
    local = getattr(tensor, "_local_tensor", None)
    local = getattr(local, "elem", local)
    is_held = isinstance(local, torch.Tensor) and is_plain(local) and local.numel()
    return StorageWeakRef(storages.of(local)) if is_held and local is not None else None
