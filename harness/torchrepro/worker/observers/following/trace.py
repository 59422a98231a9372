"""One process's way through the program: its side, its keys and its tensors' lineages."""

from __future__ import annotations

import functools

import torch

from torchrepro.shared.logs.lockstep_log import Part, Plan, Spot
from torchrepro.worker.backend.isolation import isolated
from torchrepro.worker.observers.following import sides, sites, tensors
from torchrepro.worker.observers.following.gradients import Gradients, Readers
from torchrepro.worker.observers.following.lineage import Lineages
from torchrepro.worker.observers.following.sides import Side, SyncPoint
from torchrepro.worker.observers.following.work import Works
from torchrepro.worker.watch.watch import Watch


class ProcessTrace:
    def __init__(self, watch: Watch, plan: Plan) -> None:
        self._watch, self._plan = watch, plan
        self._keys = sites.Keys()
        self.lineages = Lineages()
        self.gradients = Gradients(self._meet_gradient)
        self.works = Works()

    @functools.cached_property
    def side(self) -> Side:
        """Made at the first call, since only then does a spawned process know its name."""
        return sides.SIDES[self._plan.role](self._plan, self.lineages, self._watch)

    @property
    def step(self) -> int:
        return self._watch.step

    def key(self, *identity: object) -> str:
        return self._keys.next(self.step, *identity)

    def noise(self, result_key: str | None) -> float:
        return self.side.noise(self._keys.period(self.step), result_key)

    def spot(self, operator: str) -> Spot:
        return Spot(operator, self._watch.place())

    def meet(self, point: SyncPoint) -> bool:
        """Whether its tensors now hold the lead's values."""
        if not point.tensors:
            return True
        with isolated():
            met = self.side.meet(point)
            for name, values in met.theirs.items():
                tensors.overwrite(point.tensors[name], values)
        return met.agrees

    def close(self) -> None:
        if "side" in vars(self):
            self._watch.write(self.side.tally())
            for work in self.works:
                self._watch.write(work)

    def _meet_gradient(self, readers: Readers, gradient: torch.Tensor) -> torch.Tensor | None:
        with isolated():
            if not tensors.is_plain(gradient):
                return None
            is_own = readers.is_own or readers.is_leaf
            name = f"gradient of {readers.name}"
            point = SyncPoint(
                self.key("gradient", *readers.keys),
                Part.GRADIENT,
                readers.spot,
                {name: gradient},
                decides=is_own or self.lineages.of([gradient]).origin is None,
            )
            theirs = self.side.meet(point).theirs.get(name)
        if theirs is None:
            return None
        # The gradient may be another tensor's too. A clone keeps its graph, if it has one.
        with self._watch.unseen():
            other = gradient.clone()
        with isolated():
            tensors.overwrite(other, theirs)
            self.lineages.agreed(other)
        return other
