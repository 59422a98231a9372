"""Whether a smaller form of a case still fails as the case does."""

from __future__ import annotations

from torchrepro.model.cells.records import Cell
from torchrepro.shared.protocol import Outcome


def same_failure(one: Cell, other: Cell) -> bool:
    """Equal signatures, or garbage in the same outputs: stray memory may be NaN or any number."""
    if one.outcome is not other.outcome or not one.outcome.failed:
        return False
    return one.signature == other.signature or bool(
        _garbage(one) and _garbage(one) == _garbage(other)
    )


def may_read_stray_memory(cell: Cell) -> bool:
    return cell.outcome is Outcome.CRASH or bool(_garbage(cell))


def _garbage(cell: Cell) -> set[str]:
    return {each.output for each in cell.faults if each.is_garbage}
