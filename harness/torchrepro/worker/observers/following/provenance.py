"""What has happened to each tensor since the two runs last agreed on it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch

from torchrepro.shared.logs.lockstep_log import LocatedCall
from torchrepro.worker.judge.compare import precision
from torchrepro.worker.observers.following import tensors


class Provenance(NamedTuple):
    operators: frozenset[str] = frozenset()
    precision: str = "float64"
    is_random: bool = False
    """It depends on a draw that was not replayed."""
    origin: LocatedCall | None = None
    """The first call on its way that had no counterpart, or another result than that."""

    def joined(self, later: Provenance) -> Provenance:
        return Provenance(
            self.operators | later.operators,
            precision.coarsest((self.precision, later.precision)),
            self.is_random or later.is_random,
            self.origin or later.origin,
        )


_NONE = Provenance()


class Provenances:
    def __init__(self) -> None:
        self._by_memory: dict[int, Provenance] = {}

    def of(self, several: Iterable[torch.Tensor]) -> Provenance:
        found = _NONE
        for tensor in several:
            if own := self._by_memory.get(tensors.memory(tensor)):
                found = own if found is _NONE else found.joined(own)
        return found

    def made(self, results: Iterable[torch.Tensor], provenance: Provenance) -> None:
        for tensor in results:
            if tensor.numel():
                self._by_memory[tensors.memory(tensor)] = provenance

    def drifted(self, tensor: torch.Tensor, origin: LocatedCall) -> None:
        self.made([tensor], self.of([tensor]).joined(Provenance(origin=origin)))

    def agreed(self, tensor: torch.Tensor) -> None:
        if tensors.is_whole(tensor):
            self._by_memory.pop(tensors.memory(tensor), None)
