"""What `shrink` found, for a terminal and as JSON."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torchrepro.features.shrink import search
from torchrepro.features.shrink.search import ShrunkCase, SizeEdge
from torchrepro.features.shrink.stages import Culprit
from torchrepro.features.shrink.workarounds import WorkaroundTrial
from torchrepro.model import text
from torchrepro.model.cells import signatures
from torchrepro.model.cells.cell_ids import Selector
from torchrepro.model.cells.records import Cell
from torchrepro.services.execution.runner import Job
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.same_failure import same_failure


@dataclass(frozen=True)
class ShrinkAnswer:
    failure: Cell
    shrunk: ShrunkCase
    attempts: Sequence[WorkaroundTrial] | None
    export_command: str
    culprit: Culprit | None


def _edge_words(edge: SizeEdge, failure: Cell) -> str:
    if edge.fails_from == 1:
        return "fails at 1 too"
    start, less, below = f"fails from {edge.fails_from:,}", f"{edge.fails_from - 1:,}", edge.below
    if below is None or same_failure(failure, below):
        return f"fails at {edge.fails_from:,}; its edge was not found"
    if below.outcome is Outcome.PASS:
        return f"{start}; {less} {'passes' if below.checked else 'runs, with values unchecked'}"
    if below.outcome.failed:
        return f"{start}; {less} fails another way: {signatures.shown(below.signature)}"
    return f"{start}; {less} cannot be run: {_first_line(below)}"


def _culprit_words(culprit: Culprit) -> str:
    if culprit.stage is None:
        return f"No stage of the compiler can be named: {culprit.evidence}."
    words = f"The stage is {culprit.stage}: {culprit.evidence}."
    if culprit.subsystem:
        words += f" Among its {culprit.subsystem}, the failure starts with {culprit.step}."
    return words


def _baseline(answer: ShrinkAnswer) -> tuple[str, float] | None:
    """The failing step's own time if it has one, or else the fastest workaround's."""
    if answer.failure.timing:
        return "the failing step", answer.failure.timing.median_s
    timings = [each.cell.timing for each in answer.attempts or () if each.works]
    times = [each.median_s for each in timings if each]
    return ("the fastest", min(times)) if len(times) > 1 else None


def for_terminal(answer: ShrinkAnswer) -> str:
    failure, shrunk = answer.failure, answer.shrunk
    headline = signatures.headline(failure.outcome.value, failure.signature)
    lines = [f"{failure.label}  {headline}", ""]
    if answer.culprit:
        lines += [_culprit_words(answer.culprit), ""]
    if shrunk.edges:
        rows = [
            [each.argument, f"{each.was:,} -> {each.fails_from:,}", _edge_words(each, failure)]
            for each in shrunk.edges
        ]
        lines.append(f"The smallest form, after {text.counted(shrunk.runs, 'run')}:")
        lines += text.table(rows, "  ")
    else:
        lines.append("It has no whole-number argument above 1 to reduce.")
    if not shrunk.is_complete:
        lines.append("Time ran out, so a smaller form may exist. Raise --seconds.")
    if not shrunk.repeats:
        lines.append(
            "Run once more, it did not fail in the same way: it is flaky, as are its edges."
        )
    if answer.attempts is not None:
        rows = [[each.workaround, _attempt_words(each, answer)] for each in answer.attempts]
        lines += ["", "Ways round, at the original size:", *text.table(rows, "  ")]
    return text.printable("\n".join([*lines, "", f"Next: {answer.export_command}"]))


def export_command(job: Job, word: str, options: Sequence[str]) -> str:
    case = str(Selector(job.case.name, job.variant.name if len(job.case.variants) > 1 else None))
    if Selector.parse(word).case != job.case.name:
        place = word.partition("::")[0]
        case = f"{place if place.endswith('.py') else job.case.path}::{case}"
    words = ["torchrepro", "export", case, "--mode", job.mode.name, *options]
    if job.arguments:
        values = (f"{k}={json.dumps(v, separators=(',', ':'))}" for k, v in job.arguments.items())
        words += ["--set", ",".join(values)]
    return shlex.join(words)


def for_json(answer: ShrinkAnswer) -> dict[str, Any]:
    failure, shrunk, culprit = answer.failure, answer.shrunk, answer.culprit
    return {
        "case": failure.case,
        "variant": failure.variant,
        "mode": failure.mode,
        "outcome": failure.outcome.value,
        "signature": shrunk.cell.signature,
        "arguments": search.arguments_of(shrunk.job),
        "edges": [
            {
                "argument": edge.argument,
                "was": edge.was,
                "fails_from": edge.fails_from,
                "below": edge.below and edge.below.outcome.value,
                "summary": _edge_words(edge, failure),
            }
            for edge in shrunk.edges
        ],
        "ways": [
            {
                "name": attempt.workaround,
                "works": attempt.works,
                "outcome": attempt.cell.outcome.value,
                "checked": attempt.cell.checked,
                "median_s": attempt.cell.timing and attempt.cell.timing.median_s,
                "summary": _attempt_words(attempt, answer),
            }
            for attempt in answer.attempts or ()
        ],
        "compiler": culprit and {**vars(culprit), "summary": _culprit_words(culprit)},
        "runs": shrunk.runs,
        "complete": shrunk.is_complete,
        "repeats": shrunk.repeats,
        "export": answer.export_command,
    }


def _attempt_words(attempt: WorkaroundTrial, answer: ShrinkAnswer) -> str:
    cell = attempt.cell
    if same_failure(answer.failure, cell):
        return "fails in the same way"
    if cell.outcome.failed:
        return f"fails another way: {signatures.shown(cell.signature)}"
    if not attempt.works:
        return f"cannot be tried: {_first_line(cell)}"
    words = "works" if cell.checked else "runs, with values unchecked"
    if cell.timing:
        words += f": {text.seconds(cell.timing.median_s)} a step"
        if base := _baseline(answer):
            words += f", {cell.timing.median_s / max(base[1], 1e-9):,.2f}x {base[0]}"
    return words


def _first_line(cell: Cell) -> str:
    return (cell.message or cell.outcome.value).split("\n")[0][:160]
