"""Noticing NaN or Inf in a loss, a gradient or an output, and whether training recovers from it."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.linalg import vector_norm

from torchrepro.shared.logs.check_log import Carrier, Cause, NonFinite, Origin
from torchrepro.worker.backend import flags
from torchrepro.worker.observers.checker.company import OtherThreads
from torchrepro.worker.observers.checker.non_finite import origins
from torchrepro.worker.observers.checker.non_finite.origins import Origins, State
from torchrepro.worker.observers.checker.non_finite.replays import Forward
from torchrepro.worker.watch.watch import Watch

_HUNTED_STEPS = 2
_MOST_FORWARDS = 4
"""Kept for a replay. Each holds a batch."""
_MOST_REPLAYS = 20
_OPEN = (Cause.UNKNOWN, Cause.UNJUDGED)


@dataclass(frozen=True)
class _Probe:
    """A number on its way from the GPU, which is not waited for."""

    what: Carrier
    step: int
    value: torch.Tensor
    arrived: Any
    forwards: list[Forward]


class Tracker:
    def __init__(self, watch: Watch, found: Origins, threads: OtherThreads) -> None:
        self.hunts_until = -1
        self._watch, self._origins, self._threads = watch, found, threads
        self._probes: deque[_Probe] = deque()
        self._forwards: deque[Forward] = deque(maxlen=_MOST_FORWARDS)
        self._replays = 0
        self._of_output: NonFinite | None = None
        self._of_training: NonFinite | None = None
        self._lead = 0.0
        """By how many the losses since `_of_training` that were not finite outnumber the others."""

    @property
    def is_done(self) -> bool:
        """After one has been explained, the weights are spoilt and the rest is its echo."""
        found = self._of_training
        return bool(
            found and found.origin.cause not in _OPEN and not self._watch.regions.has_scaler
        )

    def keep(self, forward: Forward) -> None:
        self._forwards.append(forward)

    def next_step(self) -> None:
        self._forwards.clear()

    def look(self, what: Carrier, tensors: Sequence[torch.Tensor], *, waits: bool) -> None:
        tensors = origins.readable(tensors)
        if self.is_done or not tensors:
            return
        if what is Carrier.LOSS and any(each.numel() > 1 for each in tensors):
            what = Carrier.OUTPUT  # A test, or a stage of a pipeline, brings its own gradient.
        is_later = not waits and all(each.is_cuda for each in tensors)
        self.collect(waits=not is_later)
        if is_later:
            self._send_probes(what, tensors)
            return
        worst, at = max((state, -at) for at, state in enumerate(origins.states(tensors)))
        origin = self._origins.of(tensors[-at]) if worst else Origin(Cause.UNKNOWN)
        self._note(what, worst, self._watch.step, origin, list(self._forwards))

    def before_update(self) -> None:
        """The loss has all but arrived, since the whole backward pass is queued behind it."""
        self.collect(waits=True)
        if self._of_training and self._lead <= 0 and self._watch.regions.has_scaler:
            self._watch.write(replace(self._of_training, is_recovered=True))
            self._of_training = None

    def collect(self, *, waits: bool) -> None:
        while self._probes and (waits or self._probes[0].arrived.query()):
            probe = self._probes.popleft()
            with flags.waiting_allowed():
                probe.arrived.synchronize()
            state = origins.state_of(probe.value.item())
            self._note(probe.what, state, probe.step, Origin(Cause.UNKNOWN), probe.forwards)

    def forked(self) -> None:
        self._probes.clear()

    def _send_probes(self, what: Carrier, tensors: Sequence[torch.Tensor]) -> None:
        # A gradient's answer comes after the update, when a replay would meet other weights.
        forwards = [] if what is Carrier.GRADIENT else list(self._forwards)
        for group in origins.groups(tensors):
            with torch.cuda.device(tensors[group[0]].device), torch.no_grad():
                first, *others = own = [tensors[at] for at in group]
                largest = origins.largest(own).max() if others else vector_norm(first, math.inf)
                value = largest.to("cpu", non_blocking=True)  # This goes to pinned memory.
                arrived = torch.cuda.Event()
                arrived.record()
            self._probes.append(_Probe(what, self._watch.step, value, arrived, forwards))

    def _note(
        self, what: Carrier, state: State, step: int, origin: Origin, forwards: list[Forward]
    ) -> None:
        is_output = what is Carrier.OUTPUT
        first = self._of_output if is_output else self._of_training
        if what is Carrier.LOSS:
            self._lead = (self._lead if first else 0) + (1 if state else -1)
        elif state and not is_output:
            self._lead = math.inf  # No scaler has stopped it.
        if state < (State.NAN if is_output else State.INF):  # Masked logits are infinite.
            return
        if first is None:
            self.hunts_until = self._watch.step + _HUNTED_STEPS
            found = NonFinite(what, "NaN" if state is State.NAN else "Inf", step, origin)
            self._write(found)  # The replay may crash.
            if origin.cause is Cause.UNKNOWN and self._replays < _MOST_REPLAYS:
                self._replays += 1
                self._write(replace(found, origin=self._replayed(what, forwards)))
        elif first.origin.cause in _OPEN and origin.cause is not Cause.UNKNOWN:
            self._write(replace(first, origin=origin))

    def _replayed(self, what: Carrier, forwards: list[Forward]) -> Origin:
        for forward in [] if self._threads.are_at_work else forwards:  # They would feel it.
            with self._origins.replaying():
                results = forward.again(self._watch, backward=what is Carrier.GRADIENT)
                results = origins.readable(results)
                if found := [e for e, state in zip(results, origins.states(results)) if state]:
                    return self._origins.of(found[0])
        return Origin(Cause.UNKNOWN)

    def _write(self, found: NonFinite) -> None:
        if found.what is Carrier.OUTPUT:
            self._of_output = found
        else:
            self._of_training = found
        if found.origin.cause not in _OPEN:
            self.hunts_until = -1
        self._watch.write(found)
