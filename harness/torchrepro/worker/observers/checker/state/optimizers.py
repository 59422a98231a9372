"""An optimizer must update the model's own weights, each once, and from a state of its own."""

from __future__ import annotations

import gc
import weakref
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from torchrepro.shared.calls.kernels import Relation
from torchrepro.worker.observers.checker.ranks.agreements import is_noted
from torchrepro.worker.observers.checker.registry import Report
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.plain import is_plain
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch.observer import LiveCall, Observer
from torchrepro.worker.watch.watch import Watch


class Optimizers(Observer):
    def __init__(self, watch: Watch, report: Report) -> None:
        self._watch, self._report = watch, report
        self._updates: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        """Of each, since the last that was new."""
        self._owners: dict[Any, tuple[StorageWeakRef, list[tuple[int, int]]]] = {}
        """For each tensor of a state, the optimizers and weights that have used it, in turn."""
        self._has_searched = False
        self._passes = 0
        self._twins: list[tuple[torch.Tensor, int]] = []
        """The gradients that two weights have in common, with their versions."""

    def after_backward(self) -> None:
        """Autograd may give two weights views of one gradient, which a write then changes twice."""
        self.before_update(None)
        self._passes += 1
        regions = self._watch.regions
        if is_noted(self._passes):
            groups = regions.steps.weights_by_optimizer() or [
                list(each.parameters()) for each in self._watch.models
            ]
            self._twins = [(e, e._version) for group in groups for e in _common_gradients(group)]

    def before_update(self, optimizer: Any) -> None:
        twins, self._twins = self._twins, []
        if any(each._version != version and each.any() for each, version in twins):
            function = type(optimizer).step if optimizer else torch.autograd.backward
            detail = "they have one gradient in common, and it was changed in place"
            self._report(
                LiveCall(function, (), {}, self._watch.place), Relation.SHARED_GRADIENT, detail
            )

    def after_update(self, optimizer: Any) -> None:
        if optimizer not in self._updates:
            self._updates.update(dict.fromkeys([*self._updates, optimizer], 0))
        self._updates[optimizer] += 1
        # Another's may share a counter, or list a weight twice, on purpose.
        is_torchs = type(optimizer).__module__.startswith("torch.optim.")
        if not (is_torchs and is_noted(self._updates[optimizer])):
            return
        call = LiveCall(type(optimizer).step, (), {}, self._watch.place)
        weights = [each for group in optimizer.param_groups for each in group["params"]]
        learning = [each for each in weights if each.grad is not None]
        if count := len(learning) - len(set(map(id, learning))):
            self._report(call, Relation.UPDATED_TWICE, f"it lists {count} of its weights again")
        elif self._shares_its_state(optimizer, learning):
            self._report(call, Relation.SHARED_STATE, "both update the same tensor")
        if name := self._replaced([e for e in weights if e.requires_grad and e.grad is None]):
            self._report(call, Relation.REPLACED_WEIGHT, f"no optimizer has the present {name}")

    def _shares_its_state(self, optimizer: Any, weights: list[torch.Tensor]) -> bool:
        """One may take over from another, which then must not come back."""
        self._owners = {k: v for k, v in self._owners.items() if not v[0].expired()}
        for weight in weights:
            own = (id(optimizer), id(weight))
            for each in filter(is_plain, tensors_in(optimizer.state.get(weight))):
                weak = StorageWeakRef(storages.of(each))
                owners = self._owners.setdefault((weak.cdata, each.storage_offset()), (weak, []))[1]
                if own in owners[:-1]:
                    return True
                owners += [own] * (own not in owners)
        return False

    def _replaced(self, idle: list[torch.Tensor]) -> str | None:
        """A weight that has a gradient and no optimizer, and has taken the place of an idle one."""
        if not idle or self._has_searched:
            return None
        named = [each for model in self._watch.models for each in model.named_parameters()]
        in_models = {id(each) for _, each in named}
        trained = self._watch.regions.steps.trained()
        left_out = {v.shape: k for k, v in named if v.grad is not None and id(v) not in trained}
        strays = [each for each in idle if id(each) not in in_models and each.shape in left_out]
        if not strays:
            return None
        self._has_searched = True  # It is slow. A layer that has never run may still hold it.
        holders = (each for each in gc.get_referrers(strays[0]) if isinstance(each, dict))
        is_held = any(value is strays[0] for each in holders for value in each.values())
        return None if is_held else left_out[strays[0].shape]


def _common_gradients(weights: list[torch.Tensor]) -> list[torch.Tensor]:
    """Tied weights are one, even if they are two objects."""
    owners: dict[int, int] = {}
    pairs = ((each, each.grad) for each in weights if each.grad is not None)
    return [
        gradient
        for weight, gradient in pairs
        if is_plain(weight) and is_plain(gradient) and gradient.numel()
        if owners.setdefault(gradient.data_ptr(), weight.data_ptr()) != weight.data_ptr()
    ]
