"""From a child's transcript to its cell's record: outcome, message and signature."""

import dataclasses
import re
from pathlib import Path

from torchrepro.model import text
from torchrepro.model.cells import signatures
from torchrepro.model.cells.failures import Failure
from torchrepro.model.cells.records import Cell
from torchrepro.model.cells.redaction import Redactor
from torchrepro.model.errors import UserError
from torchrepro.model.programs import watched_runs
from torchrepro.services import files, imported_files
from torchrepro.services.execution.supervision import WAITING, Limits, Transcript
from torchrepro.shared.messages.case_info import CaseInfo
from torchrepro.shared.messages.outcomes import Outcome, Result
from torchrepro.shared.messages.progress import FirstCall, Imported, Kernels, Phase, Remarks, Timing
from torchrepro.shared.messages.server import CHANNEL_LOST
from torchrepro.shared.messages.tasks import Tidied

_HARNESS_PHASES = (Phase.START, Phase.QUEUE, Phase.REFERENCE, Phase.VERDICT)
_HARNESS_FRAMES = re.compile(
    r'^(  File ".*/torchrepro/worker/[\w/]+\.py", line \d+ in|Extension modules:) .*\n?',
    re.MULTILINE,
)
_FATAL_MESSAGE = re.compile(
    r"^(?:.*what\(\):|free\(\)|malloc|corrupted|double free|munmap_chunk|Could not load|Unable to)"
    r".*",
    re.MULTILINE,
)


def to_cell(
    blank: Cell, case: CaseInfo, transcript: Transcript, limits: Limits, redact: Redactor
) -> Cell:
    result, phrase = _result(case, transcript, limits)
    kernels = transcript.last(Kernels) or Kernels((), ())
    remarks = transcript.last(Remarks) or Remarks()
    first = transcript.last(FirstCall)
    tidied = transcript.last(Tidied) or Tidied()
    imported = transcript.last(Imported) or Imported({})
    cell = dataclasses.replace(
        blank,
        outcome=result.outcome,
        checked=result.checked,
        message=result.message,
        location=result.location,
        faults=result.faults,
        errors=result.errors,
        backend=kernels.backend,
        kernels=kernels.kernels,
        graph_breaks=kernels.graph_breaks,
        notes=remarks.notes,
        warnings=remarks.warnings,
        precision=result.precision or (first.precision if first else None),
        shared=transcript.is_shared,
        imports_hash=imported_files.remember(imported.files, case.path),
        left_changed=tidied.left,
        timing=transcript.last(Timing),
        duration_s=round(sum(s for phase, s in transcript.phases_s.items() if phase != WAITING), 3),
        phases_s={phase: round(s, 3) for phase, s in transcript.phases_s.items()},
    )
    cell = redact.cell(cell)
    if not cell.outcome.failed:
        return cell
    failure = Failure(cell.outcome, phrase or _key_phrase(cell), cell.faults)
    return dataclasses.replace(cell, signature=failure.signature)


def _key_phrase(cell: Cell) -> str:
    phrase = "out of memory" if cell.outcome is Outcome.OOM else cell.message or ""
    if phrase == "AssertionError" and cell.location:  # A bare `assert` is known by its code.
        phrase += ": " + cell.location.partition("   ")[2]
    return signatures.of_message(phrase)


def own_output(transcript: Transcript) -> str:
    """What the child printed, without the harness's part of a crash's stack."""
    return _HARNESS_FRAMES.sub("", transcript.output)


def how_it_died(transcript: Transcript, limits: Limits) -> tuple[Outcome, str, str]:
    """The outcome, signature and message for a child that did not end as it should."""
    if transcript.stopped_for is Outcome.TIMEOUT:
        return Outcome.TIMEOUT, "no end in time", f"no end within {limits.seconds:g} s"
    if transcript.stopped_for is Outcome.OOM:
        most = text.size(limits.memory_bytes)
        return Outcome.OOM, "out of memory", f"killed for using too much memory (limit {most})"
    status = transcript.status or 0
    message = watched_runs.death(status)
    phrase = message.removeprefix("killed by ") if status < 0 else f"exit status {status}"
    return Outcome.CRASH, phrase, message


def _result(case: CaseInfo, transcript: Transcript, limits: Limits) -> tuple[Result, str | None]:
    """The child's own result, unless its death overrules that, and the death's key phrase."""
    own = transcript.last(Result)
    if own and transcript.is_done:
        ended_well = not transcript.status or transcript.stopped_for is Outcome.TIMEOUT
        if ended_well or own.outcome is not Outcome.PASS:
            return own, None
    if transcript.status == CHANNEL_LOST:
        message = "the case closed the harness's file descriptors, so its result was lost"
        return Result(Outcome.INCONCLUSIVE, message=message), None
    if own and case.is_script and transcript.status == 0 and transcript.phase is Phase.STEP:
        return own, None  # The script left through os._exit(0).
    outcome, phrase, message = how_it_died(transcript, limits)
    if transcript.is_done:
        message += " after the step, as the process ended"
    else:
        message += f" in the {transcript.phase.value}"
    if said := _FATAL_MESSAGE.search(transcript.output):
        message += "\n" + said[0].strip()[:400]
    if transcript.phase in _HARNESS_PHASES:
        outcome = Outcome.INCONCLUSIVE
    return Result(outcome, message=message, location=_location(case, transcript.output)), phrase


def _location(case: CaseInfo, output: str) -> str | None:
    """The case's innermost line in the stack that faulthandler printed."""
    path = Path(case.path)
    dump = output.rpartition("Stack (most recent call first)")[2]  # Python 3.14 adds a C stack.
    found = re.search(rf'{re.escape(path.name)}", line (\d+) in', dump)
    if found is None:
        return None
    try:
        code = files.read_source(path).split("\n")[int(found[1]) - 1].strip()
    except (UserError, IndexError):
        code = ""
    return f"{path.name}:{found[1]}   {code[:200]}".rstrip()
