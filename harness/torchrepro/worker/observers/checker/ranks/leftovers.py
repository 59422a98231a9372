"""What `reduce` leaves with a rank that only gives. It is a fault once that rank relies on it."""

from __future__ import annotations

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from torchrepro.shared.calls.kernels import Relation
from torchrepro.worker.backend import isolation
from torchrepro.worker.judge.calls.op_call import describe
from torchrepro.worker.judge.compare import magnitudes
from torchrepro.worker.observers.checker.registry import Report
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.plain import is_plain
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch.observer import LiveCall

_SAMPLED = 512


class Leftovers:
    """Programs often scale it or read its number on every rank, and then use only the root's."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._left: dict[int, tuple[StorageWeakRef, torch.Tensor, LiveCall]] = {}

    def add(self, tensor: torch.Tensor, call: LiveCall) -> None:
        self._left = {k: v for k, v in self._left.items() if not v[0].expired()}
        weak = StorageWeakRef(storages.of(tensor))
        self._left[weak.cdata] = (weak, _sample(tensor), call)

    def read(self, call: LiveCall, *, is_operator: bool) -> None:
        given = filter(is_plain, tensors_in((call.args, call.kwargs))) if self._left else ()
        for each in (each for each in given if storages.identity(each) in self._left):
            _, left, reduce = self._left[storages.identity(each)]
            exchange = describe(call.function).traits.exchange if is_operator else None
            is_relied_on = exchange.reduces if exchange else call.place().code.startswith("print(")
            with isolation.isolated():
                is_relied_on = is_relied_on and torch.equal(_sample(each), left)
            if is_relied_on:
                detail = f"{call.name} at {call.place().line} reads a partial result"
                self._report(reduce, Relation.SPOILT_INPUT, detail)


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    return magnitudes.sample(storages.as_bytes(tensor), _SAMPLED)
