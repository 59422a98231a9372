"""Which operator gets the next round.

Each stream's rounds follow from the seed and from that stream's own past, so the number of workers
and their speed change only how far each stream gets.
"""

import heapq
import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torchrepro.shared.messages.fuzzing import EFFORT_OF_COMPILING
from torchrepro.shared.messages.stacks import Mode

_LEAST_STREAMS = 64
"""A few operators get several streams each, so that every worker has one."""
_DISCOUNT = 0.25
"""The part of a round's effort that counts if it reached a new kernel."""

Group = tuple[Mode, ...]
"""Modes that one child can serve."""


@dataclass(order=True)
class Stream:
    spent: float
    """Its effort so far, divided by its weight."""
    seed: str
    operator: str = field(compare=False)
    weight: float = field(compare=False)
    modes: Group = field(compare=False)
    rounds: int = field(default=0, compare=False)
    kernels: set[str] = field(default_factory=set, compare=False)

    @property
    def round_seed(self) -> str:
        return f"{self.seed} {self.rounds}"


def groups(modes: Sequence[Mode]) -> list[Group]:
    kinds = dict.fromkeys((mode.device, mode.compiled) for mode in modes)
    return [tuple(each for each in modes if (each.device, each.compiled) == kind) for kind in kinds]


class Schedule:
    """Groups of modes share the effort equally, and a group's operators by their weights."""

    def __init__(self, seed: int, weights: Mapping[Group, Mapping[str, float]]) -> None:
        self._waiting = {group: _streams(seed, group, each) for group, each in weights.items()}
        self._spent = dict.fromkeys(weights, 0.0)

    def take(self) -> Stream | None:
        """It is the caller's until `give_back`."""
        ready = [group for group, streams in self._waiting.items() if streams]
        if not ready:
            return None
        return heapq.heappop(self._waiting[min(ready, key=self._spent.__getitem__)])

    def give_back(self, stream: Stream, effort: float, new_kernels: Sequence[str]) -> None:
        effort = max(effort, 1.0)
        self._spent[stream.modes] += effort
        stream.spent += effort * (_DISCOUNT if new_kernels else 1) / stream.weight
        stream.rounds += 1
        stream.kernels.update(new_kernels)
        heapq.heappush(self._waiting[stream.modes], stream)


def _streams(seed: int, group: Group, weights: Mapping[str, float]) -> list[Stream]:
    copies = math.ceil(_LEAST_STREAMS / max(len(weights), 1))
    least_effort = EFFORT_OF_COMPILING if group[0].compiled else 1
    streams = []
    for operator, weight in weights.items():
        for copy in range(copies):
            name = f"{seed} {group[0].device} {operator} {copy}"
            # Heavy operators tend to come first, which matters in a run too short to reach all.
            start = random.Random(name).expovariate(weight) * least_effort
            streams.append(Stream(start, name, operator, weight, group))
    heapq.heapify(streams)
    return streams
