"""What a child's ending means: the cell's outcome, message and signature."""

from __future__ import annotations

import dataclasses
import re
import signal
from pathlib import Path
from typing import Any

from torchrepro.model import signatures, text
from torchrepro.model.cases import CaseInfo
from torchrepro.model.codec import decode
from torchrepro.model.records import Cell, Outcome
from torchrepro.model.redaction import Redactor
from torchrepro.services.supervision import WAITING, Ending, Limits

_CHANNEL_LOST = 121
_JUDGING = ("queue", "reference", "verdict")
_HARNESS_FRAMES = re.compile(
    r'^(  File ".*/torchrepro/worker/\w+\.py", line \d+ in|Extension modules:) .*\n?', re.MULTILINE
)
_LAST_WORDS = re.compile(
    r"^(?:.*what\(\):|free\(\)|malloc|corrupted|double free|munmap_chunk|Could not load|Unable to)"
    r".*",
    re.MULTILINE,
)


def to_cell(blank: Cell, case: CaseInfo, ending: Ending, limits: Limits, redact: Redactor) -> Cell:
    facts = {**ending.facts, **_death(case, ending, limits)}
    names = {"case": blank.case, "variant": blank.variant, "mode": blank.mode}
    seen = decode(Cell, {**facts, **names})
    cell = dataclasses.replace(
        seen,
        threads=blank.threads,
        file=blank.file,
        source=blank.source,
        source_hash=blank.source_hash,
        duration_s=round(sum(s for phase, s in ending.phases_s.items() if phase != WAITING), 3),
        phases_s={phase: round(s, 3) for phase, s in ending.phases_s.items()},
    )
    if cell.outcome is Outcome.WRONG and cell.errors:
        lines = [f"{each.name} {each.fault}: {each.detail}" for each in cell.errors]
        if facts["faults"] > len(lines):
            lines.append(f"and {text.counted(facts['faults'] - len(lines), 'more output')}")
        signature = signatures.of_outputs(cell.errors, facts["faults"])
        cell = dataclasses.replace(cell, message="\n".join(lines), signature=signature)
    cell = redact.cell(cell)
    if cell.outcome.failed and cell.signature is None:
        phrase = "out of memory" if cell.outcome is Outcome.OOM else cell.message or ""
        if phrase == "AssertionError" and cell.location:
            phrase += ": " + cell.location.partition("   ")[2]
        cell = dataclasses.replace(cell, signature=signatures.of_message(phrase))
    return cell


def own_output(ending: Ending) -> str:
    """What the child printed, without the harness's part of a crash's stack."""
    return _HARNESS_FRAMES.sub("", ending.output)


def how_it_died(ending: Ending, limits: Limits) -> tuple[Outcome, str, str]:
    """The outcome, signature and message for a child that did not end as it should."""
    if ending.stopped_for == "time":
        return Outcome.TIMEOUT, "no end in time", f"no end within {limits.seconds:g} s"
    if ending.stopped_for == "memory":
        most = text.size(limits.memory_bytes)
        return Outcome.OOM, "out of memory", f"killed for using too much memory (limit {most})"
    status = ending.status or 0
    if status < 0:
        try:
            name = signal.Signals(-status).name
        except ValueError:
            name = f"signal {-status}"
        return Outcome.CRASH, name, f"killed by {name}"
    return Outcome.CRASH, f"exit status {status}", f"exited with status {status}"


def _death(case: CaseInfo, ending: Ending, limits: Limits) -> dict[str, Any]:
    """Facts that overrule the child's own, when it did not get to finish."""
    done = ending.facts.get("done")
    if done and (ending.status == 0 or ending.stopped_for == "time"):
        return {}
    if done and ending.facts["outcome"] != "pass":
        return {}  # Its own failure came first.
    if ending.status == _CHANNEL_LOST:
        message = "the case closed the harness's file descriptors, so its result was lost"
        return {"outcome": "inconclusive", "message": message}
    if case.is_script and ending.status == 0 and ending.phase == "step":
        return {"outcome": "pass"}
    outcome, signature, message = how_it_died(ending, limits)
    message += " after the step, as the process ended" if done else f" in the {ending.phase}"
    if said := _LAST_WORDS.search(ending.output):
        message += "\n" + said[0].strip()[:400]
    location = _location(case, ending.output)
    facts: dict[str, Any] = {"message": message, "location": location, "errors": []}
    if not done and ending.phase in ("start", *_JUDGING):
        return {**facts, "outcome": "inconclusive"}
    return {**facts, "outcome": outcome.value, "signature": signature}


def _location(case: CaseInfo, output: str) -> str | None:
    """The case's innermost line in the stack that faulthandler printed."""
    path = Path(case.path)
    dump = output.rpartition("Stack (most recent call first)")[2]  # Python 3.14 adds a C stack.
    found = re.search(rf'{re.escape(path.name)}", line (\d+) in', dump)
    if found is None:
        return None
    try:
        code = path.read_text(errors="replace").split("\n")[int(found[1]) - 1].strip()
    except (OSError, IndexError):
        code = ""
    return f"{path.name}:{found[1]}   {code[:200]}".rstrip()
