"""A backward pass must read the values that its forward pass had.

Autograd's version counters miss a write through `.data` or NumPy, by a collective or a fused
optimizer, and any write under saved-tensor hooks.
"""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from torchrepro.shared.calls.kernels import Relation
from torchrepro.shared.operators.traits import Kind
from torchrepro.worker.backend import isolation
from torchrepro.worker.judge import refusals
from torchrepro.worker.judge.calls.op_call import describe
from torchrepro.worker.judge.compare import magnitudes
from torchrepro.worker.observers.checker.kernels.overwrites import Overwrites
from torchrepro.worker.observers.checker.registry import Report
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.plain import is_plain
from torchrepro.worker.tensors.trees import map_tensors, tensors_in
from torchrepro.worker.watch import nodes, places
from torchrepro.worker.watch.callers import PACKAGE
from torchrepro.worker.watch.observer import LiveCall, Observer, Proceed
from torchrepro.worker.watch.watch import Watch

__tracebackhide__ = True

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}
_SAVED = "torchrepro_saved"
_AUTOGRAD = os.path.join(os.path.dirname(torch.autograd.__file__), "")
_SAMPLED, _MOST_TENSORS, _FIRST_STEPS = 256, 8, 2
_ROUNDED = 1e-5
"""Relative. It covers float32's error in the norm of a long row."""


@dataclass
class _Sample:
    storage: StorageWeakRef
    """While this lives, no other storage has its identity."""
    span: range
    values: torch.Tensor
    layout: tuple[Any, ...]
    leaf: torch.Tensor | None
    """Autograd saves a leaf itself, so it reads whatever `.data` has been set to since."""

    def now(self) -> int:
        leaf = self.leaf
        if leaf is not None and _has_memory(leaf) and _layout(leaf) == self.layout:
            return storages.identity(leaf)
        return int(self.storage.cdata)


class SavedTensors(Observer):
    def __init__(self, watch: Watch, report: Report, overwrites: Overwrites) -> None:
        """What a custom kernel has overwritten is that kernel's finding."""
        self._watch, self._report, self._overwrites = watch, report, overwrites
        self._saves: dict[type, bool] = {}

    def function(self, call: LiveCall, proceed: Proceed) -> Any:
        watch = self._watch
        is_due = watch.step < _FIRST_STEPS or watch.regions.pace.has_news
        is_due |= watch.settings.every_call
        if not (is_due and torch.is_grad_enabled()) or _is_transformed():
            return proceed()
        earlier = nodes.of((call.args, call.kwargs))
        result = proceed()
        if made := list(filter(self._may_save, nodes.made(result, earlier))):
            tensors = tensors_in((result, call.args, call.kwargs))[:_MOST_TENSORS]
            with isolation.isolated():
                samples = [_sample(each) for each in tensors if _has_memory(each)]
            for node in made:
                node.metadata[_SAVED] = samples
        return result

    def operator(self, call: LiveCall, proceed: Proceed) -> Any:
        node = nodes.current()
        if node and (samples := node.metadata.get(_SAVED)) and _is_a_formulas(call):
            given = {
                storages.identity(e): e
                for e in filter(_has_memory, tensors_in((call.args, call.kwargs)))
                if not self._overwrites.holds(e)
            }
            for each in samples:
                if (key := each.now()) in given and _matters(call, each, given[key]):
                    detail = "autograd did not see that write, so the gradient is not the loss's"
                    self._report(call, Relation.STALE_SAVED, detail)
        return proceed()

    def _may_save(self, node: Any) -> bool:
        if type(node) not in self._saves:
            self._saves[type(node)] = any(e.startswith("_raw_saved_") for e in dir(type(node)))
        return self._saves[type(node)]


def _is_transformed() -> bool:
    """Under `torch.func` a new tensor is wrapped, and has no memory to look at."""
    return torch._C._functorch.peek_interpreter_stack() is not None


def _has_memory(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) and bool(tensor.numel()) and not storages.is_freed(tensor)


def _sample(tensor: torch.Tensor) -> _Sample:
    span, leaf = storages.span(tensor), tensor if tensor.is_leaf and tensor.requires_grad else None
    values = magnitudes.sample(_words(tensor, span, _WORDS[tensor.element_size()]), _SAMPLED)
    return _Sample(StorageWeakRef(storages.of(tensor)), span, values, _layout(tensor), leaf)


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def _words(tensor: torch.Tensor, span: range, word: torch.dtype) -> torch.Tensor:
    return storages.as_bytes(tensor)[span.start : span.stop].view(word)


def _is_a_formulas(call: LiveCall) -> bool:
    """A hook, or a checkpoint's recomputation, may read what it likes."""
    operator = describe(call.function)
    if _is_transformed():
        return False
    if operator.written or operator.kind is Kind.RANDOM or not refusals.computes(call.function):
        return False
    files = (file for file, _ in places.stack(sys._getframe()) if not file.startswith(PACKAGE))
    return operator.is_aten and next(files, _AUTOGRAD).startswith(_AUTOGRAD)


def _is_as_it_was(words: torch.Tensor, old: _Sample) -> bool:
    """But for rounding, since a weight that each call normalises again moves by its last bits."""
    dtype, is_same = old.layout[0], torch.equal(words, old.values)
    if is_same or not dtype.is_floating_point or words.element_size() == 1:
        return is_same
    now, before = (each.view(dtype) for each in (words, old.values))
    most = max(2 * torch.finfo(dtype).eps, _ROUNDED)
    return torch.allclose(now, before, rtol=most, atol=0, equal_nan=True)


def _matters(call: LiveCall, old: _Sample, tensor: torch.Tensor) -> bool:
    """Whether it has changed so as to change the result. Many arguments only lend their shapes."""
    with isolation.isolated():
        if storages.of(tensor).nbytes() < old.span.stop or tensor.device != old.values.device:
            return False
        memory = _words(tensor, old.span, old.values.dtype)
        if _is_as_it_was(magnitudes.sample(memory, _SAMPLED), old):
            return False
        tensors = tensors_in((call.args, call.kwargs))
        if not all(map(is_plain, tensors)):
            return False
        copy = storages.copier([memory, *tensors])
        args, kwargs = map_tensors(copy, (call.args, call.kwargs))

        def run() -> list[torch.Tensor]:
            with isolation.same_generators(tensor.device):
                return [each.clone() for each in tensors_in(call.function(*args, **kwargs))]

        now, again = run(), run()
        copy(memory)[magnitudes.positions(len(memory), _SAMPLED, memory.device)] = old.values
        return all(map(storages.is_equal, now, again)) and not all(
            map(storages.is_equal, now, run())
        )
