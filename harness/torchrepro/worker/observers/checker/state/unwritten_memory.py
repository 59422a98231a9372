"""Memory that torch itself has left unwritten. It is a fault once its contents get anywhere.

What torch's own code allocates is filled with a number that is all but zero, and that no kernel
gives. So it shows who has written it, even where the watch did not see that.
"""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from torchrepro.shared.calls.judgements import Judgement
from torchrepro.shared.calls.kernels import Relation
from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.logs.check_log import Reach, Traced
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.operators.table import traits_of
from torchrepro.shared.operators.traits import Kind
from torchrepro.worker.backend import isolation, memory
from torchrepro.worker.judge import refusals
from torchrepro.worker.judge.calls import operator_results
from torchrepro.worker.judge.calls.op_call import OpCall, describe
from torchrepro.worker.judge.subjects.operator import values_read
from torchrepro.worker.observers.checker.examining import Examiner
from torchrepro.worker.observers.checker.kernels.unwritten import Unwritten
from torchrepro.worker.observers.checker.registry import CallRegistry
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.plain import is_plain
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch import places
from torchrepro.worker.watch.callers import PACKAGE
from torchrepro.worker.watch.observer import LiveCall, Proceed
from torchrepro.worker.watch.watch import Watch

__tracebackhide__ = True

_FILLS = {2: (torch.int16, 0x53), 4: (torch.int32, 0x53A5C3), 8: (torch.int64, 0x53A5C3A5C3)}
"""By the size of an element, the bits of a subnormal number."""
_MOST_ELEMENTS, _MOST_FILLED = 1 << 22, 4096
_TORCH = os.path.join(os.path.dirname(torch.__file__), "")
_HANDS_ON = (PACKAGE, f"{_TORCH}overrides.py", os.path.join(_TORCH, "utils", "_device.py"))
_SHARES_BUFFERS = os.path.join(_TORCH, "distributed", "")
"""Other ranks write to its buffers, whose padding nobody reads."""


class UnwrittenMemory:
    def __init__(
        self, watch: Watch, registry: CallRegistry, examiner: Examiner, followed: Unwritten
    ) -> None:
        self._watch, self._registry, self._examiner = watch, registry, examiner
        self._followed = followed
        self._filled: dict[int, StorageWeakRef] = {}
        self._leaves_tails: dict[tuple[Any, torch.device], bool] = {}

    def operator(self, call: LiveCall, proceed: Proceed) -> Any:
        traits = describe(call.function).traits
        if (traits.is_uninitialised and self._is_torchs()) or self._is_a_copy(call):
            return self._fill(proceed())
        if self._filled and not traits.reads_only_shape:
            self._mark_what_it_reads(call)
        return self._with_its_tail(call, proceed()) if traits.has_open_tail else proceed()

    def _mark_what_it_reads(self, call: LiveCall) -> None:
        if not (given := list(filter(self._is_filled, tensors_in((call.args, call.kwargs))))):
            return
        bound = OpCall.bind(call.function, call.args, call.kwargs)
        traits = bound.traits
        if (
            not (traits.gives_number or refusals.computes(call.function))
            or bound.kind is Kind.CONSTANT
        ):
            return
        is_drawn = bound.written if bound.kind is Kind.RANDOM else []
        read = [e for e in tensors_in(values_read(bound)) if not any(e is w for w in is_drawn)]
        for each in given:
            # An expanded one only stands for a shape, as in vmap's rule for a convolution.
            is_read = any(each is other for other in read) and all(each.stride())
            if is_read and bound.operator.is_aten:
                with isolation.isolated():
                    marks = _is_fill(each)
                    is_unwritten = 2 * int(marks.sum()) >= max(marks.numel(), 1)
                if is_unwritten:
                    self._follow(call, Relation.READS_UNWRITTEN, each, marks)
            if storages.span(each) == range(storages.of(each).nbytes()):
                self._filled.pop(storages.identity(each), None)

    def _is_torchs(self) -> bool:
        """A program may well hand `empty` to a model, only to see its shapes or its speed."""
        function = self._examiner.inside.function
        files = (file for file, _ in places.stack(sys._getframe()))
        caller = next((each for each in files if not each.startswith(_HANDS_ON)), _TORCH)
        if caller.startswith(_TORCH):
            return not caller.startswith(_SHARES_BUFFERS)
        return bool(
            function and not traits_of(function.name).is_uninitialised and tensors_in(function.args)
        )

    def _is_a_copy(self, call: LiveCall) -> bool:
        """A model may be moved or cast before its weights are loaded."""
        operator = describe(call.function)
        if operator.kind is not Kind.CAST or operator.written or not self._is_filled(call.args[0]):
            return False
        with isolation.isolated():
            return bool(_is_fill(call.args[0]).all())

    def _is_filled(self, tensor: torch.Tensor) -> bool:
        if not (self._filled and _can_be_filled(tensor)):
            return False
        found = self._filled.get(storages.identity(tensor))
        return found is not None and not found.expired()

    def _fill(self, tensor: torch.Tensor) -> torch.Tensor:
        if len(self._filled) >= _MOST_FILLED:
            self._filled = {k: v for k, v in self._filled.items() if not v.expired()}
        is_small = _can_be_filled(tensor) and 0 < tensor.numel() <= _MOST_ELEMENTS
        if is_small and len(self._filled) < _MOST_FILLED:
            words, bits = _FILLS[tensor.element_size()]
            with isolation.isolated():
                storages.as_bytes(tensor).view(words).fill_(bits)
                if tensor.is_cuda:  # Another stream may be the first to write to it.
                    torch.cuda.current_stream(tensor.device).synchronize()
            self._filled[storages.identity(tensor)] = StorageWeakRef(storages.of(tensor))
        return tensor

    def _with_its_tail(self, call: LiveCall, result: torch.Tensor) -> torch.Tensor:
        bound = OpCall.bind(call.function, call.args, call.kwargs)
        if not all(map(is_plain, (*bound.tensors, result))):
            return result
        with isolation.isolated():
            written = tensors_in(operator_results.named(bound, result))[0]
            if written.shape == result.shape:
                return result
            marks = torch.ones_like(result, dtype=torch.bool)
            marks[tuple(map(slice, written.shape))] = False
            if not self._leaves_tails.get(key := (call.function, result.device)):
                self._leaves_tails[key] = bool(result[marks].any()) or (
                    key not in self._leaves_tails and _leaves_nan(bound, marks)
                )
        if self._leaves_tails[key]:
            self._follow(call, Relation.UNWRITTEN, result, marks)
        return result

    def _follow(
        self, call: LiveCall, relation: Relation, tensor: torch.Tensor, marks: torch.Tensor
    ) -> None:
        place = call.place()
        detail = f"nothing wrote {int(marks.sum()):,} of {marks.numel():,} elements"
        report = functools.partial(self._report, call.pinned(), relation, detail)
        with self._examiner.unfelt():
            self._followed.left([(tensor.detach(), marks)], (), (call.name, place.line), report)

    def _report(
        self, call: LiveCall, relation: Relation, detail: str, reach: Reach, reader: str | None
    ) -> None:
        place = call.place()
        if reach is Reach.UNKNOWN:
            self._watch.not_seen(call.name, Reason.UNFOLLOWED, line=(place.file, place.number))
            return
        harm = f"{reader} reads them" if reader and relation is Relation.UNWRITTEN else ""
        judgement = Judgement(Outcome.WRONG, detail=detail, relation=relation, harm=harm)
        self._examiner.note(call, self._registry.know((call.name, relation), call), judgement)
        self._watch.write(Traced(call.name, place.line, reach))


def _can_be_filled(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) and tensor.is_floating_point() and tensor.element_size() in _FILLS


def _is_fill(tensor: torch.Tensor) -> torch.Tensor:
    words, bits = _FILLS[tensor.element_size()]
    return tensor.detach().resolve_neg().view(words) == bits


def _leaves_nan(call: OpCall, tail: torch.Tensor) -> bool:
    """Zeros may be the kernel's, or those of memory that is fresh from the system."""
    with memory.fresh_memory_as_nan(tail.device.type):
        return bool(call.run()[tail].any())
