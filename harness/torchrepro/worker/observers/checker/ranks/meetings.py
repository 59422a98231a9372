"""What ranks have noted, which meets once the program has ended.

Nothing is sent and nothing is waited for, so a dead rank holds up no other.
"""

from __future__ import annotations

import functools
import glob
import os
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchrepro.shared.calls.judgements import Judgement
from torchrepro.shared.logs.check_log import Found, Judged
from torchrepro.shared.logs.watch_log import CallSite
from torchrepro.worker.backend import isolation
from torchrepro.worker.observers.checker.registry import CallRegistry
from torchrepro.worker.tensors.trees import map_tensors
from torchrepro.worker.watch.watch import Watch

_SUFFIX = ".shares"


@dataclass
class Note:
    """One rank's part in something that several do together."""

    turn: Hashable
    """The same on each of them, and for nothing else."""
    rank: int
    """Among those `size` ranks."""
    size: int
    place: CallSite
    step: int
    number: int = 0
    """Of its call in the registry."""

    def judge(self, all_ranks: Sequence[Any]) -> Judgement | None:
        """None unless all that it needs was noted."""
        raise NotImplementedError


class Meetings:
    def __init__(self, watch: Watch, registry: CallRegistry) -> None:
        self._watch, self._registry = watch, registry
        self._notes: list[Note] = []

    def add(self, note: Note) -> None:
        self._notes.append(note)

    def forked(self) -> None:
        self._notes = []

    def close(self) -> None:
        if not self._notes:
            return
        stem = self._watch.log.stem
        with isolation.isolated():
            for each in self._notes:
                vars(each).update(map_tensors(torch.Tensor.cpu, vars(each)))
            torch.save(self._notes, stem + ".part")
        os.replace(stem + ".part", stem + _SUFFIX)  # A rank may be killed as it writes.
        self._registry.defer(Job(stem))


@dataclass(frozen=True)
class Job:
    stem: str

    def entries(self, path: str) -> Iterator[object]:
        by_turn: dict[tuple[type, Hashable], list[Note]] = {}
        for file in glob.glob(os.path.join(glob.escape(os.path.dirname(path)), f"*{_SUFFIX}")):
            for each in _loaded(file):
                by_turn.setdefault((type(each), each.turn), []).append(each)
        faulty: set[int] = set()
        for own in _loaded(self.stem + _SUFFIX):
            all_ranks = by_turn[type(own), own.turn]
            if own.number in faulty or (judgement := own.judge(all_ranks)) is None:
                continue
            if not judgement.outcome.failed:
                yield Judged(own.number, judgement.unchecked)
            # Otherwise the notes of two jobs may have been mixed.
            elif len({each.rank for each in all_ranks}) == len(all_ranks):
                faulty.add(own.number)
                yield Judged(own.number)
                yield Found(own.number, own.place, own.step, judgement)


@functools.cache
def _loaded(file: str) -> list[Note]:
    return list(torch.load(file, weights_only=False))
