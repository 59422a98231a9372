"""One capture from start to end: its scratch folder, and the files that it leaves."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from torchrepro.features.capture import casefile, explanation, similar_cases
from torchrepro.model.errors import UserError
from torchrepro.model.programs.recordings import Recording
from torchrepro.services import files
from torchrepro.services.execution import machine


def prepare(out: Path) -> Path:
    """Refuse an output that cannot be written, before the program runs. Give a scratch folder."""
    if out.suffix != ".py":
        raise UserError(f"{out}: the output is a case file, such as case_model.py")
    files.claim(out, casefile.MARK, "capture")
    return Path(tempfile.mkdtemp(prefix="torchrepro-capture-"))


def finish(
    recording: Recording, out: Path, program: str, *, sync: bool, stack: Sequence[str] = ()
) -> str:
    """Write the case file and any saved tensors, and give the report."""
    tensors = None
    if recording.failure and recording.failure.tensors:
        tensors = out.with_suffix(".tensors.pt")
        shutil.move(recording.failure.tensors, tensors)
    if recording.calls:
        redact = machine.redactor([out.absolute().parent]).text
        name = tensors.name if tensors else None
        files.replace_text(out, casefile.render(recording, redact(program), name, redact))
    alike = similar_cases.lines(recording.failure)
    saved = str(tensors) if tensors else None
    return "\n".join(explanation.report(recording, str(out), saved, alike, sync, stack))
