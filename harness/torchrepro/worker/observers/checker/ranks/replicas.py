"""The replicas that DDP and FSDP1 keep must have the same gradients and weights."""

from __future__ import annotations

import itertools
import sys
import traceback
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from torchrepro.shared.calls.kernels import Relation
from torchrepro.worker.observers.checker.ranks import agreements
from torchrepro.worker.observers.checker.ranks.agreements import Agreements, Values, sample
from torchrepro.worker.watch.observer import LiveCall
from torchrepro.worker.watch.watch import Watch

_AVERAGING_HOOKS = ("default_hooks", "powerSGD_hook", "quantization_hooks")


@dataclass
class _Wrapper:
    module: weakref.ref[Any]
    number: int
    is_local: bool = False
    """Whether its last backward pass was meant to keep each rank's gradients apart."""
    may_drift: bool = False
    """Whether an update has followed such a pass, as in local SGD."""
    mark: Hashable = None


@dataclass
class _Pass:
    call: LiveCall
    step: int
    turn: Hashable
    seat: agreements.Seat
    weights: dict[str, torch.Tensor]
    gradients: dict[str, torch.Tensor | None]
    is_last: bool
    """Whether it counts with no update, since its forward pass too was meant to synchronise."""


class Replicas:
    def __init__(self, watch: Watch, agreed: Agreements) -> None:
        self._watch, self._agreed = watch, agreed
        self._wrappers: list[_Wrapper] = []
        self._numbers = itertools.count()
        self._passes = self._updates = 0
        self._pending: dict[int, _Pass] = {}

    def collective(self) -> None:
        """DDP broadcasts as it is made, so it is known even if the program never calls it."""
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_code.co_name == "__init__" and frame.f_globals.get("__name__") == _HOME:
                self._meet(frame.f_locals.get("self"))

    def after_backward(self) -> None:
        self._passes += 1
        is_due = agreements.is_noted(self._updates + 1)
        if is_due and agreements.is_noted(self._passes) and _has_ranks():
            for layer in (each for model in self._watch.models for each in model.modules()):
                self._meet(layer)
        for wrapper in list(self._wrappers):
            earlier = self._pending.pop(wrapper.number, None)
            if (module := wrapper.module()) is None:
                self._wrappers.remove(wrapper)
                self._settle(earlier)
                continue
            is_on = _synchronises(module)
            if wrapper.is_local or not is_on:  # Another model's pass does not end that.
                earlier_mark, wrapper.mark = wrapper.mark, _mark(module)
                wrapper.is_local = not is_on or wrapper.mark == earlier_mark
            if is_due and not wrapper.is_local:
                self._begin(wrapper, module)

    def before_update(self, optimizer: Any) -> None:
        """Of several backward passes that add up, only the last need synchronise."""
        self._updates += 1
        groups = optimizer.param_groups if self._pending else ()
        updated = {id(each) for group in groups for each in group["params"]}
        for wrapper in self._wrappers:
            wrapper.may_drift |= wrapper.is_local
            if last := self._pending.get(wrapper.number):
                names = [name for name, each in last.weights.items() if id(each) in updated]
                self._note(last, names, with_weights=not wrapper.may_drift)
                last.weights = {k: v for k, v in last.weights.items() if id(v) not in updated}

    def close(self) -> None:
        while self._pending:
            self._settle(self._pending.popitem()[1])

    def _meet(self, module: Any) -> None:
        is_wrapper = isinstance(module, DistributedDataParallel) or _flat_weight(module) is not None
        if is_wrapper and not any(each.module() is module for each in self._wrappers):
            self._wrappers.append(_Wrapper(weakref.ref(module), next(self._numbers)))

    def _begin(self, wrapper: _Wrapper, module: Any) -> None:
        group, weights = _replicated(module)
        weights = {name: each for name, each in weights.items() if each.grad is not None}
        if weights and group.size() > 1:
            self._pending[wrapper.number] = _Pass(
                LiveCall(torch.autograd.backward, (), {}, self._watch.place).pinned(),
                self._watch.step,
                (wrapper.number, self._passes, agreements.turn_of(group)),
                (group.rank(), group.size()),
                weights,
                {name: sample(each.grad) for name, each in weights.items()},
                getattr(module, "require_forward_param_sync", True),
            )

    def _settle(self, last: _Pass | None) -> None:
        """With an optimizer, a gradient that it never took may have been meant for nothing."""
        if last and last.is_last and not self._updates:
            self._note(last, list(last.weights), with_weights=False)

    def _note(self, last: _Pass, names: list[str], *, with_weights: bool) -> None:
        values: Values = {}
        for name in names:
            first, weight = last.gradients[name], last.weights[name]
            # The program may have averaged it since, by itself.
            now = first if weight.grad is None else sample(weight.grad)
            values[f"the gradient of {name} is not the same on each rank"] = first, now
            if with_weights:
                values[f"{name} itself is not the same on each rank"] = (sample(weight),)
        if values:
            turn = (last.turn, names[0])
            self._agreed.note(last.call, Relation.REPLICAS, turn, last.seat, values, last.step)


_HOME = DistributedDataParallel.__module__


def _has_ranks() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _mark(wrapper: Any) -> Hashable:
    """It changes with each backward pass that reaches the wrapper."""
    gradients = (each.grad for each in wrapper.parameters() if each.grad is not None)
    return next(((id(each), each._version) for each in gradients), None)


def _flat_weight(module: Any) -> Any:
    """FSDP1's, in which each unit keeps its own."""
    return getattr(getattr(module, "__dict__", {}).get("_handle"), "flat_param", None)


def _synchronises(wrapper: Any) -> bool:
    """Not under `no_sync`, nor with a hook of the program's own, which may keep gradients local."""
    if isinstance(wrapper, DistributedDataParallel):
        is_on = wrapper.require_backward_grad_sync
        hooks = [hook for hook, _ in getattr(wrapper, "_comm_hooks", ())]
    else:
        is_on, hooks = wrapper._sync_gradients, [*filter(None, [wrapper._comm_hook])]
    homes = (getattr(each, "__module__", "") for each in hooks)
    return bool(is_on and all(each.endswith(_AVERAGING_HOOKS) for each in homes))


def _replicated(wrapper: Any) -> tuple[Any, dict[str, torch.Tensor]]:
    """The group whose ranks each have these weights."""
    if isinstance(wrapper, DistributedDataParallel):
        named, ignored = wrapper.module.named_parameters(), wrapper.parameters_to_ignore
        return wrapper.process_group, {k: v for k, v in named if k not in ignored}
    flat, across = _flat_weight(wrapper), vars(wrapper).get("_inter_node_pg")
    weights = dict(zip(flat._fqns, flat._params or [flat]))
    if across is not None and across.size() > 1:
        return across, weights
    return wrapper.process_group, {} if wrapper._handle.uses_sharded_strategy else weights
