"""Noticing NaN or Inf in a loss, a gradient or an output, and knowing which call made it.

Many are harmless, such as a mask's. So each is followed from storage to storage, and reported
only when it arrives.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from torchrepro.shared.logs.check_log import Cause, NonFinite, Origin
from torchrepro.worker.tensors.plain import is_plain
from torchrepro.worker.watch.watch import Watch

_HUNTED_STEPS = 2
_MOST_MARKS = 4096


class State(IntEnum):
    FINITE = 0
    INF = 1
    NAN = 2


@dataclass(frozen=True)
class _Probe:
    """A number on its way from the GPU, which is not waited for."""

    what: str
    step: int
    least: State
    value: torch.Tensor
    arrived: Any


class Tracker:
    def __init__(self, watch: Watch) -> None:
        self.is_done = False
        """After one has been explained, the weights are spoilt and the rest is its echo."""
        self.hunts_until = -1
        self._watch = watch
        self._origins: dict[int, tuple[StorageWeakRef, Origin]] = {}
        self._probes: deque[_Probe] = deque()

    def inherited(
        self, inputs: Sequence[tuple[torch.Tensor, State]], made: State, here: Origin
    ) -> Origin | None:
        """The origin of a call's NaN or Inf, or None if the call itself is that."""
        for tensor, state in sorted(inputs, key=lambda each: -each[1]):
            if state is State.FINITE:
                break
            origin = self._origin(tensor) or self._unmarked(here)
            if state >= made or origin.cause is not Cause.GIVEN:
                return origin
        return None

    def mark(self, tensor: torch.Tensor, origin: Origin) -> None:
        if len(self._origins) > _MOST_MARKS:
            self._origins = {k: v for k, v in self._origins.items() if not v[0].expired()}
        reference = StorageWeakRef(_storage(tensor))  # It also keeps the address from reuse.
        self._origins[reference.cdata] = (reference, origin)

    def look(
        self, what: str, tensors: Sequence[torch.Tensor], least: State, *, waits: bool
    ) -> None:
        tensors = readable(tensors)
        if self.is_done or not tensors:
            return
        if not waits and all(each.is_cuda for each in tensors):
            self._send_probes(what, tensors, least)
            self.collect(waits=False)
            return
        worst, at = max((state, -at) for at, state in enumerate(states(tensors)))
        if worst >= least:
            origin = self._origin(tensors[-at]) or self._unmarked(Origin(Cause.GIVEN))
            self._report(what, worst, self._watch.step, origin)

    def collect(self, *, waits: bool) -> None:
        while self._probes and (waits or self._probes[0].arrived.query()):
            probe = self._probes.popleft()
            probe.arrived.synchronize()
            state = _state(probe.value.item())
            if state >= probe.least and not self.is_done:
                self._report(probe.what, state, probe.step, Origin(Cause.UNKNOWN))

    def forked(self) -> None:
        self._probes.clear()

    def _send_probes(self, what: str, tensors: Sequence[torch.Tensor], least: State) -> None:
        for group in _groups(tensors):
            with torch.cuda.device(tensors[group[0]].device), torch.no_grad():
                largest = _largest([tensors[at] for at in group]).max()
                value = largest.to("cpu", non_blocking=True)  # This goes to pinned memory.
                arrived = torch.cuda.Event()
                arrived.record()
            self._probes.append(_Probe(what, self._watch.step, least, value, arrived))

    def _report(self, what: str, state: State, step: int, origin: Origin) -> None:
        self.is_done = origin.cause is not Cause.UNKNOWN
        if self.is_done or self.hunts_until < 0:
            self.hunts_until = self._watch.step + _HUNTED_STEPS
            value = "NaN" if state is State.NAN else "Inf"
            self._watch.write(NonFinite(what, value, step, origin))

    def _origin(self, tensor: torch.Tensor) -> Origin | None:
        marked = self._origins.get(_storage(tensor)._cdata)
        return marked[1] if marked else None

    def _unmarked(self, here: Origin) -> Origin:
        return Origin(Cause.UNKNOWN) if self._watch.regions.unseen_runs else here


def readable(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [
        each
        for each in tensors
        if is_plain(each) and each.is_floating_point() and each.element_size() > 1 and each.numel()
    ]


def states(tensors: Sequence[torch.Tensor]) -> list[State]:
    """Of readable tensors, with one wait for each device and dtype."""
    found = [State.FINITE] * len(tensors)
    for group in _groups(tensors):
        with torch.no_grad():
            values = _largest([tensors[at] for at in group]).tolist()
        for at, value in zip(group, values):
            found[at] = _state(value)
    return found


def has_constant(arguments: Sequence[Any]) -> bool:
    return any(isinstance(each, float) and not math.isfinite(each) for each in arguments)


def _groups(tensors: Sequence[torch.Tensor]) -> list[list[int]]:
    groups: dict[object, list[int]] = {}
    for at, each in enumerate(tensors):
        groups.setdefault((each.device, each.dtype), []).append(at)
    return list(groups.values())


def _largest(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Each one's largest magnitude, which cannot overflow as a sum can, and keeps a NaN."""
    if tensors[0].is_cuda:
        return torch.stack(torch._foreach_norm(tensors, math.inf))
    ends = torch.stack([end for each in tensors for end in (each.amin(), each.amax())])
    return ends.view(-1, 2).abs().amax(1)


def _state(value: float) -> State:
    return State.NAN if math.isnan(value) else State.INF if math.isinf(value) else State.FINITE


_storage: Callable[[torch.Tensor], Any] = getattr(
    torch.Tensor, "untyped_storage", lambda tensor: tensor.storage().untyped()
)
