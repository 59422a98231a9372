"""Having the calls on such tensors judged. They have no description, and so no case."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch

from torchrepro.shared.calls.judgements import Judgement
from torchrepro.shared.logs.check_log import Level
from torchrepro.worker.judge.calls.op_call import OpCall, describe
from torchrepro.worker.judge.oracles.formulas.nested import TAKE_APART
from torchrepro.worker.observers.checker.equivalents import nested, quantized, sparse, subclasses
from torchrepro.worker.observers.checker.examining import Examiner, of_a_combination
from torchrepro.worker.observers.checker.registry import CallRegistry, SeenCall
from torchrepro.worker.observers.checker.turns import Turns
from torchrepro.worker.ops import judging
from torchrepro.worker.tensors.trees import map_leaves, tensors_in
from torchrepro.worker.watch import nodes
from torchrepro.worker.watch.observer import LiveCall, Proceed
from torchrepro.worker.watch.watch import Watch

__tracebackhide__ = True


class Equivalents:
    def __init__(
        self, watch: Watch, registry: CallRegistry, turns: Turns, examiner: Examiner
    ) -> None:
        self._watch, self._registry, self._turns, self._examiner = watch, registry, turns, examiner
        self._opaque = self._answered = 0

    def operator(self, call: LiveCall, proceed: Proceed) -> Proceed | None:
        """What runs and judges the operator, if it works on such tensors."""
        for kind in (sparse, quantized):
            if kind.applies(call):
                return lambda: self._operator(call, proceed, kind.Pending)
        function = self._examiner.inside.function
        if not describe(call.function).traits.has_float64_form:
            # Attention over jagged tensors runs such kernels, and is judged sample by sample.
            is_jagged = bool(function and nested.applies(function))
            self._opaque += is_jagged
            is_its_backward = self._opaque and nodes.current() is not None
            return proceed if is_jagged or is_its_backward else None
        if not nested.applies(call):
            return None
        if nodes.current() is not None or (function and nested.applies(function)):
            return proceed  # Its function is judged as a whole, with its gradient.
        return lambda: self._after(call, proceed(), nested.judge, has_checked_parts=False)

    def function(self, call: LiveCall, result: Any, *, computes: bool) -> None:
        """A subclass's own operators are judged too, so few of its functions can be gaps."""
        for kind in (nested, subclasses):
            if tensors_in(result) and kind.applies(call):
                given = tensors_in((call.args, call.kwargs))
                is_opaque = any(each.is_nested and not nested.is_jagged(each) for each in given)
                is_opaque |= self._opaque > self._answered
                self._answered = self._opaque
                # One that takes a batch apart, or only gives a view of it, computes no value.
                computes &= call.name not in TAKE_APART
                with self._watch.unseen():
                    self._after(call, result, kind.judge, not (is_opaque and computes), computes)

    def constructor(self, call: LiveCall, proceed: Proceed) -> Any:
        result = proceed()
        with self._watch.unseen():
            return self._after(call, result, nested.judge, has_checked_parts=True)

    def _operator(self, call: LiveCall, proceed: Proceed, prepare: Callable[..., Any]) -> Any:
        if (known := self._know(call)) is None:
            return proceed()
        examiner, bound = self._examiner, OpCall.bind(call.function, call.args, call.kwargs)
        with self._turns.turn(known, call) as is_due:
            if not is_due:
                return proceed()
            with examiner.checking(known):
                pending: Any = judging.safely(lambda: prepare(bound))
            result = examiner.run(call, known, proceed)
            with examiner.checking(known):
                is_ready = not isinstance(pending, Judgement)
                found = judging.safely(lambda: pending.judge(result)) if is_ready else pending
                examiner.note(call, known, found)
        return result

    def _after(
        self,
        call: LiveCall,
        result: Any,
        judge: Callable[..., Judgement],
        has_checked_parts: bool,
        computes: bool = False,
    ) -> Any:
        if (known := self._know(call)) is not None:
            with self._turns.turn(known, call) as is_due, self._examiner.checking(known):
                if is_due:
                    found = judge(call, result)
                    is_gap = not has_checked_parts or (computes and found is nested.NO_FORM)
                    found = found if is_gap else of_a_combination(found)
                    self._examiner.note(call, known, found)
        return result

    def _know(self, call: LiveCall) -> SeenCall | None:
        outline = str(map_leaves(_outline, [*call.args, *call.kwargs.items()]))
        key = (call.function, outline, torch.is_grad_enabled())
        if key not in self._registry.known and self._turns.skips(call, Level.OPERATOR):
            return None
        return self._registry.know(key, call, outline)


def _outline(value: Any) -> Hashable:
    """A nested tensor's ragged axis has no one size."""
    if not isinstance(value, torch.Tensor):
        return value if isinstance(value, (int, str)) else type(value).__name__
    sizes = (value.dim(), value.size(0), value.numel()) if value.is_nested else tuple(value.shape)
    return value.layout, sizes, value.dtype, value.requires_grad
