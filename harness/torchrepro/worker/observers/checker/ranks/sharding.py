"""What sharded weights owe after a backward pass, and before an update."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from torchrepro.shared.calls.kernels import Relation
from torchrepro.worker.backend import isolation
from torchrepro.worker.observers.checker.ranks.agreements import Agreements, is_noted, sample
from torchrepro.worker.observers.checker.registry import Report
from torchrepro.worker.watch.observer import LiveCall
from torchrepro.worker.watch.watch import Watch


class ShardedWeights:
    def __init__(self, watch: Watch, agreed: Agreements, report: Report) -> None:
        self._watch, self._agreed, self._report = watch, agreed, report
        self._passes = self._updates = 0

    def after_backward(self) -> None:
        self._passes += 1
        call = LiveCall(torch.autograd.backward, (), {}, self._watch.place)
        is_seen, is_due = self._watch.regions.pace.was_all_seen, is_noted(self._passes)
        if not (is_seen or is_due):
            return
        groups = [each for each in _groups(self._watch.models) if each.reduce_grads]
        weights = [each for group in groups for each in group.fsdp_params]
        # An in-place change can drop the hook that reduces them.
        whole = (getattr(each, "_unsharded_param", None) for each in weights)
        if count := sum(each is not None and each.grad is not None for each in whole):
            detail = f"each rank keeps its own gradient of {count} of the weights"
            self._report(call, Relation.UNREDUCED, detail)
        elif is_due:
            for at, each in enumerate(weights):
                words = f"FSDP mixes gradients up, as only some ranks have {_name(each, at)}'s"
                has = torch.tensor(each.sharded_param.grad is not None, device="cpu")
                ranks = _ranks(each.sharded_param.device_mesh, None)
                self._note(call, (self._passes, ranks), words, has)

    def before_update(self, optimizer: Any) -> None:
        """Hybrid sharding and tensor parallelism keep replicas, which no one compares."""
        self._updates += 1
        if not (is_noted(self._updates) and "torch.distributed.tensor" in sys.modules):
            return
        call = LiveCall(type(optimizer).step, (), {}, self._watch.place)
        weights = (each for group in optimizer.param_groups for each in group["params"])
        for at, weight in enumerate(weights):
            for what, each in (
                (f"weight {at}", weight),
                (f"the gradient of weight {at}", weight.grad),
            ):
                axes = [
                    n for n, e in enumerate(getattr(each, "placements", ())) if e.is_replicate()
                ]
                if axes:
                    words = f"{what} counts as replicated, and differs between ranks"
                    turn = (self._updates, tuple(each.shape), _ranks(each.device_mesh, axes))
                    self._note(call, turn, words, sample(each._local_tensor))

    def _note(self, call: LiveCall, turn: Any, words: str, value: torch.Tensor | None) -> None:
        seat = torch.distributed.get_rank(), len(turn[-1])
        self._agreed.note(call, Relation.SHARDED, (turn, words), seat, {words: [value]})


def _name(weight: Any, number: int) -> str:
    return getattr(weight, "_param_fqn", None) or f"weight {number}"


def _ranks(mesh: Any, axes: Sequence[int] | None) -> tuple[int, ...]:
    """Those that differ from this one only along these axes, or along any."""
    if (own := mesh.get_coordinate()) is None:
        return ()
    index = tuple(slice(None) if axes is None or at in axes else e for at, e in enumerate(own))
    with isolation.isolated():
        return tuple(mesh.mesh[index].flatten().tolist())


def _groups(models: Iterable[torch.nn.Module]) -> Iterator[Any]:
    for model in models:
        for layer in model.modules() if hasattr(type(model), "_get_fsdp_state") else ():
            if hasattr(type(layer), "_get_fsdp_state"):
                state = layer._get_fsdp_state()  # type: ignore[operator]
                several = getattr(state, "_fsdp_param_groups", None)
                yield from filter(None, [state._fsdp_param_group] if several is None else several)
