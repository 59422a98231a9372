"""Valid calls to start from, kept in a folder with a file for each operator."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Optional

from torchrepro.shared.calls.description import Call
from torchrepro.shared.codec import decode, encode
from torchrepro.shared.operators.names import public

_SUFFIX = ".jsonl"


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
