"""Valid calls to start from, kept in a file for each operator, and which axes they let vary."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Optional

from torchrepro.shared.calls import call_changes
from torchrepro.shared.calls.call_changes import Axes
from torchrepro.shared.calls.description import Call
from torchrepro.shared.codec import decode, encode
from torchrepro.shared.operators.names import public
from torchrepro.shared.operators.table import traits_of
from torchrepro.worker.fuzz.sampler import CallSampler

_SUFFIX = ".jsonl"
_OWN_VALUES = ("a matrix", "a definite matrix", "an order")


@dataclass(frozen=True)
class Sample:
    call: Call
    dtypes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For each device, those that the operator takes in place of the call's own."""
    takes_out: bool = False
    in_place: Optional[str] = None  # noqa: UP045
    """The operator that overwrites the first argument with the same result."""


def fits(wanted: str, name: str) -> bool:
    return public(wanted).lower() in (name.lower(), name.lower().rpartition(".")[2])


def add(folder: str, samples: Iterable[Sample]) -> None:
    for sample in samples:
        with open(os.path.join(folder, public(sample.call.operator) + _SUFFIX), "a") as file:
            file.write(json.dumps(encode(sample)) + "\n")


def names(folder: str) -> list[str]:
    return sorted(
        each.removesuffix(_SUFFIX) for each in os.listdir(folder) if each.endswith(_SUFFIX)
    )


@functools.cache
def lines(folder: str, name: str) -> list[str]:
    """They are parsed only when drawn."""
    try:
        with open(os.path.join(folder, name + _SUFFIX)) as file:
            return list(dict.fromkeys(file))
    except FileNotFoundError:
        return []


def parse(line: str) -> Sample:
    return decode(Sample, json.loads(line))


def needs_own_values(operator: str) -> bool:
    """Whether random values would make its call invalid, or its problem ill-posed."""
    return traits_of(operator).needs in _OWN_VALUES


def draw_axes(call: Call, draw: CallSampler) -> Axes:
    """A guess at axes to resize together. Of matrices with a structure, only the batch."""
    tensors = {name: each for name, each in call.tensors.items() if each.shape}
    if not tensors or call.traits.needs == "an order":
        return {}
    shape = draw.one(*tensors.values()).shape
    if needs_own_values(call.operator):
        has_a_matrix = len(shape) > 2 and shape[0]  # An empty batch has no values to repeat.
        return call_changes.at(call, 0, shape[0]) if has_a_matrix else {}
    axis = draw.rng.randrange(len(shape))
    how = draw.one("from the start", "from the end", "from the end", "anywhere")
    if how != "anywhere":
        return call_changes.at(
            call, axis if how == "from the start" else axis - len(shape), shape[axis]
        )
    return call_changes.anywhere(call, shape[axis])
