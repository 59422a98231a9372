"""From a suspect to a finding: shrinking it, running its case anew, and telling it from others."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torchrepro.features.fuzz.children import FuzzChildren
from torchrepro.model.advisories.recognising import Sighted
from torchrepro.model.call_cases import findings
from torchrepro.model.cells import modes, signatures
from torchrepro.model.changes.nights import FuzzFinding
from torchrepro.model.known import triggers
from torchrepro.services import call_files, known_calls
from torchrepro.services.execution.runner import CaseFileError, Runner
from torchrepro.shared.calls.description import Call
from torchrepro.shared.calls.judgements import Investigation, Judgement
from torchrepro.shared.codec import decode
from torchrepro.shared.messages.fuzzing import LAYOUT_CAUSE, InvestigateTask, Suspect, SuspectShrunk
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.messages.stacks import Mode, Stack
from torchrepro.shared.messages.tasks import Raised
from torchrepro.shared.same_failure import Sameness, same_failure

_SHRINKING_S = 5.0
_SLOW_SHRINKING_S = 60.0
"""Where each trial compiles, or starts CUDA again."""
_LIMIT_S = 300.0
_HANG_S = 60.0
_CHECKED_DRAW = """\
def {name}(*args, **kwargs):
    from torchrepro import checked_draw

    return checked_draw(getattr(torch.ops.{packet}, "{overload}"), *args, **kwargs)
"""
Lead = tuple[str, str | None]
"""A cause, and the bundled case that it resembles. One cause can cover several known faults."""


class Unconfirmed(Exception):
    """Its text says why."""


@dataclass(frozen=True)
class Shrunk:
    investigation: Investigation
    cause: str
    mode: Mode


def shrink(children: FuzzChildren, suspect: Suspect, gib: float) -> Shrunk:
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
    found, raised = transcript.last(SuspectShrunk), transcript.last(Raised)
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
) -> FuzzFinding:
    found = shrunk.investigation
    return FuzzFinding(
        found.call.name,
        findings.trigger(found),
        outcome,
        findings.symptom(found.judgement),
        shrunk.mode.name,
        shrunk.cause,
        str(_write(folder, found, stack)),
        advisory,
        found.workarounds,
    )


def _write(folder: Path, found: Investigation, stack: Stack) -> Path:
    if (call := found.call).is_overload and call.traits.support:  # A cell judges no draw.
        packet, _, overload = call.operator.rpartition(".")
        source = _CHECKED_DRAW.format(name=call.name.strip("_"), packet=packet, overload=overload)
        found = replace(found, call=replace(call, source=source))
    return call_files.write(folder, found, f"Found by torchrepro fuzz, on torch {stack.torch}.")


def advisory(
    first: Call, judgement: Judgement, stack: Stack, smallest: Call | None = None
) -> str | None:
    call = smallest or first
    if call.kernel:
        return None
    operators = triggers.names_in(call.source or call.name)
    is_extreme = any(each.values and each.values.is_extreme for each in call.tensors.values())
    known = known_calls.match(Sighted(first, judgement, smallest, operators, is_extreme), stack)
    return known.case if known else None


def absorbed(earlier: Sequence[FuzzFinding], lead: Lead) -> list[FuzzFinding] | None:
    """`earlier` with all that a lead adds to them, or None if it is a finding of its own."""
    cause, known = lead
    if any(each.advisory == known if known else each.cause == cause for each in earlier):
        return list(earlier)
    for place, each in enumerate(earlier):
        is_telling = LAYOUT_CAUSE in cause or each.outcome is Outcome.ERROR
        if each.cause == cause and is_telling and not each.advisory:
            return [*earlier[:place], replace(each, advisory=known), *earlier[place + 1 :]]
    return None
