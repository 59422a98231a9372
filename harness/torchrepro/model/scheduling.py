"""The order in which parallel workers should take cells."""

from __future__ import annotations

import zlib

from torchrepro.model.cell_ids import Selector
from torchrepro.protocol import CaseInfo, VariantInfo


def sort_key(case: CaseInfo, variant: VariantInfo) -> float:
    """It is equal in every worker, and for all of a variant's modes.

    Neighbouring files wait for the same thing, be it cores or the card's memory, so they are
    spread over the run. Long cells come early, and those that are always timed come last, where
    their turns alone hold nothing up.
    """
    spread = zlib.crc32(str(Selector(case.name, variant.name)).encode()) / 2**32
    if variant.control:
        return 1 + spread
    is_long = variant.heavy or variant.heavy_on or case.kind == "model"
    return spread / 2 if is_long else spread
