"""The table of generators, by the operator that each one calls."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Callable, TypeVar

from torchrepro.shared.calls.description import Call
from torchrepro.worker.fuzz.drawing import CallSampler

F = "torch.nn.functional."
G = TypeVar("G", bound=Callable[[str, CallSampler], Call])


@dataclass(frozen=True)
class Generator:
    draw: Callable[[CallSampler], Call]
    weight: float
    """Its share of the time, where an operator with only samples has 1."""


GENERATORS: dict[str, Generator] = {}


def generates(*names: str, weight: float = 2) -> Callable[[G], G]:
    """The function is given the operator's name, and the draws."""

    def register(function: G) -> G:
        for name in names:
            GENERATORS[name] = Generator(functools.partial(function, name), weight)
        return function

    return register


def rank_of(name: str) -> int:
    """The 2 of `max_pool2d`."""
    return int(name[-2])
