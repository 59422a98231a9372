"""Gradients that a reentrant checkpoint or a collective drops, though the loss depends on them.

Only a result that a backward pass comes back to counts, so a metric or a detached one does not.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch.utils.checkpoint import CheckpointFunction, checkpoint
from torch.utils.weak import WeakIdKeyDictionary

from torchrepro.shared.calls.kernels import Relation
from torchrepro.shared.operators.table import traits_of
from torchrepro.shared.operators.traits import Kind
from torchrepro.worker.judge.calls.op_call import OpCall, describe
from torchrepro.worker.observers.checker.kernels.cuts import Cuts
from torchrepro.worker.observers.checker.ranks import agreements, collectives
from torchrepro.worker.observers.checker.ranks.agreements import Agreements
from torchrepro.worker.observers.checker.registry import Report
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch import modes, nodes, patches
from torchrepro.worker.watch.observer import LiveCall, Observer, Proceed
from torchrepro.worker.watch.watch import Watch

__tracebackhide__ = True

_DETACH = (torch.Tensor.detach, torch.detach)
_TAKE_A_PATTERN = (
    torch.Tensor.to,
    torch.Tensor.type_as,
    torch.Tensor.expand_as,
    torch.Tensor.view_as,
)
"""Their second tensor only lends its type or its shape."""
_OWN_SWITCHES = 2
"""A reentrant checkpoint enters and leaves one `no_grad` itself."""


@dataclass
class _Block:
    """A reentrant checkpoint's first run, in which autograd is off."""

    learnt: Any = field(default_factory=WeakIdKeyDictionary)
    """The results that would have had a gradient."""
    weights: set[int] = field(default_factory=set)
    switches: int = 0

    def function(self, call: LiveCall, result: Any) -> None:
        self.switches += call.function is torch._C._set_grad_enabled
        given = tensors_in((call.args, call.kwargs))
        self.weights.update(id(each) for each in given if each.requires_grad and each.is_leaf)
        if call.function not in _DETACH and any(e.requires_grad or e in self.learnt for e in given):
            self.learnt.update((e, None) for e in tensors_in(result) if not e.requires_grad)


class _Thread(threading.local):
    block: _Block | None = None


class CutGradients(Observer):
    def __init__(self, watch: Watch, report: Report, agreed: Agreements) -> None:
        self._watch, self._report, self._agreed = watch, report, agreed
        self._cuts, self._thread, self._undo = Cuts(), _Thread(), contextlib.ExitStack()
        self._unreached: list[tuple[LiveCall, list[str], list[Any]]] = []
        detour = patches.detoured(_apply, self._checkpoint, passes=self._is_unwatched)
        self._undo.enter_context(
            mock.patch.object(CheckpointFunction, "apply", classmethod(detour))
        )

    def function(self, call: LiveCall, proceed: Proceed) -> Any:
        result, block = proceed(), self._thread.block
        if block or self._cuts:
            traits = traits_of(call.name)
            if call.function in _TAKE_A_PATTERN:
                call = LiveCall(call.function, call.args[:1], {}, call.place)
            if not (traits.reads_only_shape or traits.kind is Kind.CONSTANT):
                (block or self._cuts).function(call, result)
        return result

    def operator(self, call: LiveCall, proceed: Proceed) -> Any:
        result, traits = proceed(), describe(call.function).traits
        if traits.exchange and not traits.peer and torch.is_grad_enabled() and not nodes.current():
            self._collective(call, OpCall.bind(call.function, call.args, call.kwargs))
        return result

    def before_update(self, optimizer: Any) -> None:
        """Until now, the program may hand a gradient across a collective by itself."""
        unreached, self._unreached = self._unreached, []
        for call, users, reached in unreached:
            if users and not reached:
                self._report(
                    call,
                    Relation.UNEXCHANGED,
                    f"{users[0]} uses its result, and its input gets no gradient",
                )

    def close(self, interrupted: bool) -> None:
        self._undo.close()
        if not interrupted:
            self.before_update(None)

    def _is_unwatched(self, _: Any) -> bool:
        regions = self._watch.regions
        is_hidden = regions.thread.is_unseen or regions.is_profiled or modes.is_tracing()
        return is_hidden or bool(self._thread.block) or not torch.is_grad_enabled()

    def _checkpoint(self, original: Any, /, *args: Any) -> Any:
        block = self._thread.block = _Block()
        try:
            result = original(*args)
        finally:
            self._thread.block = None
        # One that switches autograd off by itself may mean to have no gradient.
        if block.switches <= _OWN_SWITCHES and self._watch.regions.pace.was_all_seen:
            cut = [e for e in tensors_in(result) if e in block.learnt and not e.requires_grad]
            call = LiveCall(checkpoint, (), {}, self._watch.place).pinned()
            self._cuts.add(cut, functools.partial(self._untrained, call, block.weights))
        return result

    def _untrained(self, call: LiveCall, weights: set[int], user: str) -> None:
        """A weight that no optimizer has is as good as frozen."""
        trained = self._watch.regions.steps.trained()
        if not (weights and trained) or weights & trained:
            self._report(
                call, Relation.UNTRAINED, f"{user} uses a result of it that has no history"
            )

    def _collective(self, call: LiveCall, bound: OpCall) -> None:
        inputs, outputs = collectives.inputs_of(bound), collectives.outputs_of(bound)
        sources = [each for each in inputs if nodes.of(each)[:1] not in ([], [None])]
        if not (sources and outputs and (group := collectives.group_of(bound)).size() > 1):
            return
        call, users = call.pinned(), list[str]()
        self._cuts.add(outputs, users.append)
        if any(sources[0] is each for each in outputs):
            at = (agreements.turn_of(group), (group.rank(), group.size()), sources[0].output_nr)
            hook = nodes.hook(call.name, self._passed_through, call, users, *at)
        else:
            self._unreached.append((call, users, reached := list[Any]()))
            hook = nodes.hook(call.name, lambda _: reached.append(True))
        for node in nodes.of(sources[:1]):
            node.register_prehook(hook)

    def _passed_through(
        self, call: LiveCall, users: list[str], turn: Any, seat: Any, at: int, upstream: Any
    ) -> None:
        """Autograd takes it for the identity, which serves only if all ranks send the same back."""
        if users:
            words = f"{users[0]} sends another gradient back to it on each rank"
            self._agreed.note(
                call, Relation.UNEXCHANGED, turn, seat, {words: [agreements.sample(upstream[at])]}
            )


def _apply(function: Any, /, *args: Any) -> Any:
    return super(CheckpointFunction, function).apply(*args)
