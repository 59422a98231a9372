"""Autocast keeps each weight's 16-bit copy until its outermost block ends, even past an update."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from torchrepro.shared.calls.kernels import Relation
from torchrepro.shared.operators.traits import Kind
from torchrepro.worker.backend import flags, isolation
from torchrepro.worker.judge.calls.op_call import describe
from torchrepro.worker.observers.checker.registry import Report
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.plain import is_plain
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch.observer import LiveCall, Proceed


@dataclass
class _Cast:
    storage: StorageWeakRef
    weight: int
    """Its id. `swap_tensors` refuses a parameter that is weakly held."""
    strides: tuple[int, ...]
    compared_in: weakref.ref[LiveCall]
    """The function that made it or last read it."""


class CachedCasts:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._casts: dict[int, _Cast] = {}

    def next_step(self) -> None:
        self._casts = {k: v for k, v in self._casts.items() if not v.storage.expired()}

    def operator(self, call: LiveCall, function: LiveCall | None, proceed: Proceed) -> Proceed:
        """`function` is the public one that makes the call."""
        if function is None or not (function.note and function.note.flags.autocast):
            return proceed
        for each in filter(is_plain, tensors_in(call.args)) if self._casts else ():
            if cast := self._casts.get(storages.identity(each)):
                self._compare(cast, each, function)
        operator = describe(call.function)
        if operator.kind is Kind.CAST and not operator.written and _is_weight(call.args[0]):
            return lambda: self._noted(call.args[0], proceed(), function)
        return proceed

    def returned(self, result: Any) -> None:
        """A copy that a function hands to the program is the program's own, and may grow old."""
        for each in filter(is_plain, tensors_in(result)) if self._casts else ():
            self._casts.pop(storages.identity(each), None)

    def _noted(self, weight: torch.Tensor, cast: torch.Tensor, function: LiveCall) -> torch.Tensor:
        if is_plain(cast) and cast.element_size() == 2:
            weak = StorageWeakRef(storages.of(cast))
            self._casts[weak.cdata] = _Cast(weak, id(weight), cast.stride(), weakref.ref(function))
        return cast

    def _compare(self, cast: _Cast, view: torch.Tensor, function: LiveCall) -> None:
        given = tensors_in((function.args, function.kwargs))
        weight = next((each for each in given if id(each) == cast.weight), None)
        if weight is None or cast.compared_in() is function or storages.is_freed(weight):
            return
        cast.compared_in = weakref.ref(function)
        learns = function.note and function.note.flags.grad and weight.requires_grad
        if learns and not view.requires_grad:
            detail = "the copy was made under no_grad, so the weight gets no gradient"
            self._report(function, Relation.STALE_CAST, detail)
        with isolation.isolated(), flags.waiting_allowed():
            old = view.new_empty(0).set_(storages.of(view), 0, weight.shape, cast.strides)
            new = weight.to(old)
            if count := int(((old != new) & ~(old.isnan() & new.isnan())).sum()):
                detail = f"{count:,} of a parameter's {weight.numel():,} elements have changed"
                self._report(function, Relation.STALE_CAST, detail)


def _is_weight(value: Any) -> bool:
    is_dense = isinstance(value, torch.Tensor) and is_plain(value)
    return is_dense and value.is_leaf and value.requires_grad and value.dtype is torch.float32
