"""After a backward pass that should synchronise them, DDP's replicas must have the same gradients.

Each rank notes a sample, and the samples meet once the program has ended.
"""

from __future__ import annotations

import os
import sys
import traceback
import weakref
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from torchrepro.shared.calls.judgements import Judgement
from torchrepro.shared.calls.kernels import Relation
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.worker.backend import isolation
from torchrepro.worker.judge.compare import magnitudes
from torchrepro.worker.observers.checker.ranks.meetings import Meetings, Note
from torchrepro.worker.observers.checker.registry import CallRegistry
from torchrepro.worker.tensors.plain import as_real, is_plain
from torchrepro.worker.watch.observer import LiveCall
from torchrepro.worker.watch.watch import Watch

_SAMPLED, _FIRST_PASSES = 16, 8
_MOST_GAP = 0.02
"""Of a gradient's size. A hook may average it in 16 bits; another batch moves it by its size."""
_AVERAGING_HOOKS = ("default_hooks", "powerSGD_hook", "quantization_hooks")

Gradients = dict[str, torch.Tensor]


@dataclass
class _Replica(Note):
    gradients: list[Gradients] = field(default_factory=list)
    """After the backward pass, and before the update: a program may average them itself."""

    def judge(self, all_ranks: Sequence[Any]) -> Judgement | None:
        others = [each for each in all_ranks if each.rank != self.rank]
        differing = [
            name
            for other in others
            for name in self.gradients[0]
            if all(
                differ(a.get(name), b.get(name)) for a, b in zip(self.gradients, other.gradients)
            )
        ]
        if not differing:
            return Judgement(Outcome.PASS) if others else None
        more = f" and {len(set(differing)) - 1} more" if len(set(differing)) > 1 else ""
        detail = f"the gradient of {differing[0]}{more} is not the same on each rank"
        return Judgement(Outcome.WRONG, detail=detail, relation=Relation.REPLICAS)


class Replicas:
    def __init__(self, watch: Watch, registry: CallRegistry, meetings: Meetings) -> None:
        self._watch, self._registry, self._meetings = watch, registry, meetings
        self._wrappers: list[weakref.ref[Any]] = []
        self._passes = self._cycles = 0
        self._pending: dict[int, _Replica] = {}

    def collective(self) -> None:
        """A wrapper broadcasts as it is made, so it is known even if the program never calls it."""
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_code.co_name == "__init__" and frame.f_globals.get("__name__") == _HOME:
                own = frame.f_locals.get("self")
                if isinstance(own, DistributedDataParallel) and not any(
                    e() is own for e in self._wrappers
                ):
                    self._wrappers.append(weakref.ref(own))

    def after_backward(self) -> None:
        self._passes += 1
        self._pending = {}
        if not (self._wrappers and is_noted(self._cycles + 1)):
            return
        call = LiveCall(torch.autograd.backward, (), {}, self._watch.place)
        for number, wrapper in self._alive():
            group = wrapper.process_group
            if _synchronises(wrapper) and (gradients := _sampled(wrapper)):
                at = (number, self._passes, group._get_sequence_number_for_group())
                turn: Hashable = (os.environ.get("MASTER_PORT"), group.group_name, *at)
                self._pending[number] = _Replica(
                    turn,
                    group.rank(),
                    group.size(),
                    call.place(),
                    self._watch.step,
                    gradients=[gradients],
                )

    def before_update(self) -> None:
        """Of several backward passes that add up, only the last need synchronise."""
        for number, wrapper in self._alive():
            if note := self._pending.pop(number, None):
                call = LiveCall(torch.autograd.backward, (), {}, lambda note=note: note.place)  # type: ignore[misc]
                known = self._registry.know((call.name, Relation.REPLICAS), call)
                self._registry.judged(known, Judgement(Outcome.PASS))
                note.gradients.append(_sampled(wrapper) or note.gradients[0])
                self._meetings.add(replace(note, number=known.number))
        self._cycles += 1

    def _alive(self) -> Iterator[tuple[int, Any]]:
        found = ((number, each()) for number, each in enumerate(self._wrappers))
        return ((number, each) for number, each in found if each is not None)


_HOME = DistributedDataParallel.__module__


def is_noted(number: int) -> bool:
    """The first few are, and then each power of two. So all ranks note the same ones."""
    return number <= _FIRST_PASSES or not number & (number - 1)


def _synchronises(wrapper: Any) -> bool:
    """Not under `no_sync`, nor with a hook of the program's own, which may keep gradients local."""
    homes = (getattr(hook, "__module__", "") for hook, _ in getattr(wrapper, "_comm_hooks", ()))
    is_on = wrapper.require_backward_grad_sync and wrapper.require_forward_param_sync
    is_shared = wrapper.process_group.size() > 1
    return bool(is_on and is_shared and all(each.endswith(_AVERAGING_HOOKS) for each in homes))


def _sampled(wrapper: Any) -> Gradients:
    with isolation.isolated():
        return {
            name: magnitudes.sample(as_real(each.grad), _SAMPLED)
            for name, each in wrapper.module.named_parameters()
            if name not in wrapper.parameters_to_ignore
            if each.grad is not None and is_plain(each.grad)
        }


def differ(one: torch.Tensor | None, other: torch.Tensor | None) -> bool:
    if one is None or other is None or one.shape != other.shape:
        return False
    one, other = as_real(one).double(), as_real(other).double()
    return magnitudes.rms(one - other) > _MOST_GAP * magnitudes.rms(one)
