"""Stored records of any age, brought to today's form. Each function is from dict to dict.

Readers call these before they decode, so no other module knows what an older file lacks.
"""

from typing import Any

from torchrepro.model.cells.failures import stored_faults
from torchrepro.model.cells.records import Absence
from torchrepro.shared.codec import DecodeError, encode
from torchrepro.shared.messages.outcomes import Outcome

Record = dict[str, Any]


def readable(document: object, newest_format: int) -> Record:
    """The document, unless it has no `format` or a later torchrepro wrote it."""
    if not isinstance(document, dict) or type(found := document.get("format")) is not int:
        raise DecodeError("it has no whole number as its format")
    if found > newest_format:
        raise DecodeError(
            f"format {found} is newer than this torchrepro reads ({newest_format}); upgrade it"
        )
    return document


def run_header(record: Record) -> Record:
    """The first judge did not record its version."""
    return {"judge": 1, **record}


def cell(record: Record) -> Record:
    """Cells without `faults` and `absence` hold them only in their signature and message."""
    outcome, signature, message = map(record.get, ("outcome", "signature", "message"))
    if outcome == Outcome.WRONG.value and isinstance(signature, str):
        return {"faults": encode(stored_faults(signature)), **record}
    if outcome == Outcome.SKIP.value and isinstance(message, str):
        is_other = message.startswith(Absence.OTHER_DEVICE.value)
        if is_other or message == Absence.NO_GPU.value:
            return {"absence": Absence.OTHER_DEVICE.value if is_other else message, **record}
    return record
