"""Values that must be the same on several ranks. Their samples meet once all have ended."""

from __future__ import annotations

import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torchrepro.shared.calls.judgements import Judgement
from torchrepro.shared.calls.kernels import Relation
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.worker.backend import isolation
from torchrepro.worker.judge.compare import magnitudes
from torchrepro.worker.observers.checker.ranks.meetings import Meetings, Note
from torchrepro.worker.observers.checker.registry import CallRegistry
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.plain import as_real, is_plain
from torchrepro.worker.watch.observer import LiveCall
from torchrepro.worker.watch.watch import Watch

_SAMPLED, _FIRST_PASSES = 16, 8
_MOST_GAP = 0.02
"""Of a gradient's size. A hook may average it in 16 bits; another batch moves it by its size."""

Seat = tuple[int, int]
"""A rank, and how many must agree."""
Values = dict[str, Sequence[Any]]
"""By the words that say that they differ: samples, of which one must agree. None always does."""


@dataclass
class _Agreement(Note):
    relation: Relation = Relation.REPLICAS
    values: Values = field(default_factory=dict)

    def judge(self, all_ranks: Sequence[Any]) -> Judgement | None:
        for words, own in self.values.items():
            if any(all(map(differ, own, e.values.get(words, [None]))) for e in all_ranks):
                return Judgement(Outcome.WRONG, detail=words, relation=self.relation)
        return None


class Agreements:
    def __init__(self, watch: Watch, registry: CallRegistry, meetings: Meetings) -> None:
        self._watch, self._registry, self._meetings = watch, registry, meetings

    def note(
        self,
        call: LiveCall,
        relation: Relation,
        turn: Hashable,
        seat: Seat,
        values: Values,
        step: int | None = None,
    ) -> None:
        """`turn` is the same on each of these ranks, and for nothing else."""
        if seat[1] > 1:
            known = self._registry.know((call.name, relation, call.place().line), call)
            self._registry.judged(known, Judgement(Outcome.PASS))
            turn = (os.environ.get("MASTER_PORT"), relation, turn)
            at = (*seat, call.place(), self._watch.step if step is None else step)
            self._meetings.add(_Agreement(turn, *at, known.number, relation, values))


def is_noted(number: int) -> bool:
    """The first few are, and then each power of two. So all ranks note the same ones."""
    return number <= _FIRST_PASSES or not number & (number - 1)


def turn_of(group: Any) -> Hashable:
    return group.group_name, group._get_sequence_number_for_group()


def sample(tensor: torch.Tensor | None) -> torch.Tensor | None:
    if tensor is None or not is_plain(tensor) or not tensor.numel() or storages.is_freed(tensor):
        return None
    with isolation.isolated():
        return magnitudes.sample(as_real(tensor.detach()), _SAMPLED)


def differ(one: torch.Tensor | None, other: torch.Tensor | None) -> bool:
    if one is None or other is None or one.shape != other.shape:
        return False
    one, other = as_real(one).double(), as_real(other).double()
    return magnitudes.rms(one - other) > _MOST_GAP * magnitudes.rms(one)
