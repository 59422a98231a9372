"""One way through the program: its side, its keys and its tensors' provenances."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterable

import torch

from torchrepro.shared.logs.lockstep_log import UNORDERED, LocatedCall, LockstepPlan, Part
from torchrepro.worker.backend.isolation import isolated
from torchrepro.worker.observers.following import locations, roles, store, tensors
from torchrepro.worker.observers.following.gradients import Gradients, Readers
from torchrepro.worker.observers.following.provenance import Provenances
from torchrepro.worker.observers.following.roles import Peer, SyncPoint
from torchrepro.worker.observers.following.timings import Timings
from torchrepro.worker.watch.watch import Watch


class ProcessTrace:
    """That of a process's main thread, whose calls are known by their order."""

    def __init__(self, watch: Watch, plan: LockstepPlan) -> None:
        self._watch, self._plan = watch, plan
        self._keys = locations.Keys()
        self._lock = threading.RLock()
        self.provenances = Provenances()
        self.gradients = Gradients(self._meet_gradient)
        self.timings = Timings()

    @functools.cached_property
    def peer(self) -> Peer:
        """Made at the first call, since only then does a spawned process know its name."""
        return roles.PEERS[self._plan.role](self._plan, self._name(), self.provenances, self._watch)

    def _name(self) -> str:
        return store.claim_name(self._plan.folder, self._plan.run, is_main=self._watch.is_main)

    def call_key(self, inputs: Iterable[torch.Tensor], *identity: object) -> str:
        return self.key(*identity)

    @property
    def step(self) -> int:
        return self._watch.step

    def key(self, *identity: object) -> str:
        return self._keys.next(self.step, *identity)

    def noise(self, result_key: str | None) -> float:
        return self.peer.noise(self._keys.period(self.step), result_key)

    def locate(self, operator: str) -> LocatedCall:
        return LocatedCall(operator, self._watch.place())

    def meet(self, point: SyncPoint) -> bool:
        """Whether its tensors now hold the lead's values."""
        if not point.tensors:
            return True
        with self._lock, isolated():
            met = self.peer.meet(point)
            for name, values in met.theirs.items():
                tensors.overwrite(point.tensors[name], values)
        return met.agrees

    def close(self) -> None:
        for times in self.timings:
            self._watch.write(times)

    def _meet_gradient(self, readers: Readers, gradient: torch.Tensor) -> torch.Tensor | None:
        with isolated():
            if not tensors.is_plain(gradient):
                return None
            is_own = readers.is_own or readers.is_leaf
            name = f"gradient of {readers.name}"
            point = SyncPoint(
                self.key("gradient", *readers.keys),
                Part.GRADIENT,
                readers.site,
                {name: gradient},
                decides=is_own or self.provenances.of([gradient]).origin is None,
            )
            theirs = self.peer.meet(point).theirs.get(name)
        if theirs is None:
            return None
        # The gradient may be another tensor's too. A clone keeps its graph, if it has one.
        with self._watch.unseen():
            other = gradient.clone()
        with isolated():
            tensors.overwrite(other, theirs)
            self.provenances.agreed(other)
        return other


class UnorderedTrace(ProcessTrace):
    """That of other threads and of pools, whose calls are known by the values of their inputs.

    Those are the same bits in each run, since every result is taken over from the lead.
    """

    def __init__(self, watch: Watch, plan: LockstepPlan) -> None:
        super().__init__(watch, plan)
        self._keys = locations.UnorderedKeys(plan.folder, plan.run)

    def _name(self) -> str:
        return UNORDERED

    def call_key(self, inputs: Iterable[torch.Tensor], *identity: object) -> str:
        with isolated():
            contents = [(each.shape, each.digest) for each in map(store.Contents, inputs)]
        return self.key(contents, *identity)
