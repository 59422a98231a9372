"""Reading a cell against its case's report."""

import dataclasses

from torchrepro.model.cells import signatures
from torchrepro.model.cells.records import Cell
from torchrepro.shared.messages.case_info import CaseInfo, VariantInfo
from torchrepro.shared.messages.outcomes import Outcome


def against_report(cell: Cell, case: CaseInfo, variant: VariantInfo) -> Cell:
    """Say whether a failure is the reported one, and whether the step took the claimed path."""
    notes = [
        f"did not reach {claim} in {cell.mode}, so it does not test the report's path here"
        for modes, claim in variant.reaches.items()
        if cell.outcome is Outcome.PASS
        and cell.mode.startswith(modes)
        and not any(claim in name for name in (*cell.kernels, *cell.backend))
    ]
    words = f"{cell.signature}\n{cell.message}"
    matches = cell.outcome.failed and any(
        signatures.mentions(words, phrase) for phrase in case.symptom
    )
    return dataclasses.replace(cell, matches_report=matches, notes=(*cell.notes, *notes))
