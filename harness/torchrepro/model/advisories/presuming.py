"""Whether a stack has a cell's known fault, where the cell did not run on it."""

from __future__ import annotations

import functools

from torchrepro.model.advisories import ranges
from torchrepro.model.advisories.ranges import Range
from torchrepro.model.advisories.records import Advisories, Versions, hardware_of
from torchrepro.model.cells.cell_ids import CellId
from torchrepro.model.changes.transitions import Presumed
from torchrepro.shared.messages.stacks import Stack


class Presumptions:
    """It keeps each case's ranges, since a comparison asks about many cells of one case."""

    def __init__(self, advisories: Advisories) -> None:
        self._advisories = advisories.by_case
        self._ranges = functools.cache(lambda case: ranges.of_advisory(self._advisories[case]))

    def of(self, cell: CellId, stack: Stack) -> Presumed | None:
        """Only what was seen in the cell's own mode, on this stack's kind of hardware, counts."""
        if cell.case not in self._advisories:
            return None
        setting = cell.variant, cell.mode, hardware_of(stack, cell.device)
        bearing: list[Range] = [
            found
            for found in self._ranges(cell.case)
            if any(each.setting == setting for each in found.failures)
        ]
        statuses = [found.status(Versions.of(stack, cell.mode)) for found in bearing]
        if any(each.is_present for each in statuses):
            return Presumed.PRESENT
        return Presumed.ABSENT if statuses and all(each.is_absent for each in statuses) else None
