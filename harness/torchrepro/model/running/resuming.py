"""Which run `--resume` continues, and which of its cells still stand."""

from collections.abc import Collection

from torchrepro.model.cells.cases import public_file
from torchrepro.model.cells.records import Cell, Header
from torchrepro.shared.messages.case_info import CaseInfo
from torchrepro.shared.messages.outcomes import Outcome


def continues(new: Header, old: Header) -> bool:
    """Whether cells of the two would mean the same, so that one run can hold both."""
    fields = ("stack", "environment", "judge", "seed", "timed")
    return all(getattr(new, name) == getattr(old, name) for name in fields)


def stands(cell: Cell, case: CaseInfo) -> bool:
    """Whether the stored cell answers for the case as it is now."""
    is_same_case = (cell.file, cell.source_hash) == (public_file(case), case.source_hash)
    return is_same_case and not cell.is_in_doubt and not was_disturbed(cell, case)


def was_disturbed(cell: Cell, case: CaseInfo) -> bool:
    """A pass against a control is unchecked if the machine was busy, which a later try may mend."""
    has_control = any(each.control for each in case.variants if each.name == cell.variant)
    return has_control and cell.outcome is Outcome.PASS and not cell.checked


def is_among(cell: Cell, cases: Collection[CaseInfo]) -> bool:
    """Whether the cases of the cell's file still hold its case and its variant."""
    return any(
        case.name == cell.id.function and cell.variant in (each.name for each in case.variants)
        for case in cases
    )
