"""Which cells may share a process, and which of their results must be confirmed in their own."""

import dataclasses
import math
import re
from collections.abc import Collection

from torchrepro.model.cells import cases, signatures
from torchrepro.model.cells.records import Cell, SharedResult
from torchrepro.model.changes import transitions
from torchrepro.shared.messages.case_info import VariantInfo
from torchrepro.shared.messages.outcomes import HARMLESS, Outcome
from torchrepro.shared.messages.stacks import Mode

# Libraries keep plans, handles and graphs for the life of a process, and nothing empties those.
_SHAPES_CACHES = re.compile(r"cap_memory|\bbenchmark *=|make_graphed|cuda\.graph\b|set_\w*priority")


def may_share(
    variant: VariantInfo, mode: Mode, code: str, known: Collection[Outcome | None]
) -> bool:
    """`code` is the text of the case's file, and `known` the ways in which the cell may fail."""
    return not (
        variant.fresh
        or variant.isolate
        or variant.control  # It is a ratio between two processes, often of their first calls.
        or mode.compiled
        or cases.on_request(variant, mode.device)
        or variant.faults_gpu  # The same indexing can overrun the heap on a CPU.
        or any(each not in HARMLESS[mode.device] for each in known)
        or _SHAPES_CACHES.search(code)
    )


def is_surprise(weighed: Cell, known: Collection[Outcome | None]) -> bool:
    """`weighed` has been held against the expectations and the advisory."""
    if weighed.outcome.failed:
        return weighed.is_new_failure or weighed.outcome not in HARMLESS[weighed.device]
    return weighed.outcome is Outcome.INCONCLUSIVE or bool(known)


def confirmed(shared: Cell, alone: Cell) -> Cell:
    """The record of a cell that ran both ways: the one alone, and the other if it disagrees."""
    if shared.failure and alone.failure:
        # The size of a garbage value varies between any two runs.
        if transitions.size_gap(shared.failure, alone.failure) < math.inf:
            return alone
    elif shared.outcome is alone.outcome:
        return alone
    other = SharedResult(shared.outcome, shared.signature, shared.message)
    cell = dataclasses.replace(alone, when_shared=other)
    # Whoever reads only the outcome must not take this for a clean pass.
    checked = cell.checked and not cell.is_in_doubt
    return dataclasses.replace(cell, checked=checked, notes=(*cell.notes, disagreement(cell)))


def disagreement(cell: Cell) -> str:
    other = cell.when_shared
    assert other
    there = signatures.headline(other.outcome.value, other.signature or other.message)
    return f"{cell.outcome.value} in a process of its own, but after other cells {there}"
