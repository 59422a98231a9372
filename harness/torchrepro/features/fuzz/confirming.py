"""From a suspect to a finding: shrink it, write its case, and run that in a new interpreter."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass
from pathlib import Path

from torchrepro.features.fuzz.children import Children
from torchrepro.features.fuzz.plans import Finding
from torchrepro.model.call_cases import findings
from torchrepro.model.cells import modes, signatures
from torchrepro.services import call_files
from torchrepro.services.execution.runner import CaseFileError, Runner
from torchrepro.shared.calls.description import Call
from torchrepro.shared.calls.judgements import Investigation, Judgement
from torchrepro.shared.codec import decode
from torchrepro.shared.messages.fuzzing import Investigated, InvestigateTask, Suspect
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.messages.stacks import Mode, Stack
from torchrepro.shared.messages.tasks import Raised
from torchrepro.shared.same_failure import Sameness, same_failure

_SHRINKING_S = 5.0
_SLOW_SHRINKING_S = 60.0
"""Where each trial compiles, or starts CUDA again."""
_LIMIT_S = 300.0
_HANG_S = 60.0


class Unconfirmed(Exception):
    """Its text says why."""


@dataclass(frozen=True)
class Shrunk:
    investigation: Investigation
    cause: str
    mode: Mode


def shrink(children: Children, suspect: Suspect, gib: float) -> Shrunk:
    call, judgement = decode(Call, suspect.call), decode(Judgement, suspect.judgement)
    mode = modes.of_call(call)
    if judgement.outcome is Outcome.TIMEOUT:  # Each trial would take as long as the hang.
        return Shrunk(Investigation(call, judgement, suspect.seed, True), suspect.cause, mode)
    is_quick = judgement.outcome is Outcome.WRONG or call.device == "cpu"
    task = InvestigateTask(
        suspect, _SHRINKING_S if is_quick and not call.compiled else _SLOW_SHRINKING_S
    )
    children.end(mode)  # The child must not have started CUDA or threads, since it forks.
    transcript = children.run(task, mode, _LIMIT_S, gib)
    found, raised = transcript.last(Investigated), transcript.last(Raised)
    if found is None:
        raise Unconfirmed(raised.message if raised else "it did not fail again")
    smallest = decode(Investigation, found.investigation)
    return Shrunk(smallest, found.cause, modes.of_call(smallest.call))


def confirm(runner: Runner, shrunk: Shrunk) -> Outcome:
    """How its case fails in a new interpreter."""
    expected = shrunk.investigation.judgement.outcome
    hangs = expected is Outcome.TIMEOUT and not shrunk.mode.compiled
    with tempfile.TemporaryDirectory() as folder:
        path = _write(Path(folder), shrunk.investigation, runner.stack)
        try:
            cell = call_files.run_alone(runner, path, shrunk.mode, _HANG_S if hangs else None)
        except CaseFileError as error:
            raise Unconfirmed(str(error)) from None
    if not same_failure(shrunk.investigation.judgement, cell, Sameness.RELATED):
        said = signatures.headline(cell.outcome.value, cell.signature or cell.message)
        raise Unconfirmed(f"its case gave `{said}` in a new interpreter")
    return cell.outcome


def keep(
    folder: Path, shrunk: Shrunk, outcome: Outcome, stack: Stack, advisory: str | None
) -> Finding:
    found = shrunk.investigation
    return Finding(
        found.call.name,
        findings.trigger(found),
        outcome,
        findings.symptom(found.judgement),
        shrunk.mode.name,
        shrunk.cause,
        _write(folder, found, stack),
        advisory,
        found.workarounds,
    )


def _write(folder: Path, found: Investigation, stack: Stack) -> Path:
    return call_files.write(folder, found, f"Found by torchrepro fuzz, on torch {stack.torch}.")
