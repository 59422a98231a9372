"""The order in which parallel workers should take cells."""

from __future__ import annotations

import zlib

from torchrepro.model.cells.cell_ids import Selector
from torchrepro.shared.protocol import CaseInfo, VariantInfo

_LARGE_GIB = 4
_HEAD_OF_THE_RUN = 1 / 8


def sort_key(case: CaseInfo, variant: VariantInfo, mode: str = "") -> float:
    """It is equal in every worker.

    Neighbouring files wait for the same thing, be it cores or the card's memory, so they are
    spread over the run. Long cells come early, and apart, since a variant's modes would all wait
    for its one reference. Those that are always timed come last, where their turns alone hold
    nothing up.
    """
    name = str(Selector(case.name, variant.name))
    if variant.control:
        return 1 + _spread(name)
    if variant.heavy or variant.heavy_on or case.kind == "model" or variant.memory >= _LARGE_GIB:
        return _spread(mode + name) * _HEAD_OF_THE_RUN
    return _spread(name)


def _spread(name: str) -> float:
    return zlib.crc32(name.encode()) / 2**32
