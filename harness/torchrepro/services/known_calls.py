"""Holding calls against the bundled faults."""

import functools
import json
from collections.abc import Collection, Sequence

from torchrepro.model.advisories import recognising
from torchrepro.model.advisories.recognising import Known, Sighted
from torchrepro.model.known.triggers import Trigger, Triggers
from torchrepro.services import advisory_files, catalog
from torchrepro.shared import codec
from torchrepro.shared.calls.description import Call
from torchrepro.shared.messages.stacks import Stack

FILE = "triggers.json"


def match(sighted: Sighted, stack: Stack) -> Known | None:
    return recognising.match(sighted, stack, advisory_files.bundled(), index())


def reached(
    calls: Sequence[tuple[Call, Collection[str]]], stack: Stack
) -> dict[str, tuple[int, Known]]:
    return recognising.reached(calls, stack, advisory_files.bundled(), index())


@functools.cache
def index() -> tuple[Trigger, ...]:
    content = (catalog.shipped("cases") / FILE).read_bytes()
    return codec.decode(Triggers, json.loads(content)).triggers
