"""The answer of `check --against`, in words and as JSON."""

from collections.abc import Iterator
from typing import Any

from torchrepro.features.check import answers, report
from torchrepro.features.check.answers import Answer, Item
from torchrepro.model import text
from torchrepro.model.errors import Exit
from torchrepro.model.programs import coverage
from torchrepro.model.programs.checks import Checked
from torchrepro.model.programs.coverage import Coverage, WaivedRuns
from torchrepro.model.programs.meetings import meetings
from torchrepro.model.programs.meetings.causes import Cause, Symptom
from torchrepro.model.programs.meetings.held_runs import Held
from torchrepro.model.programs.watched_runs import Ending
from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.logs.meeting_log import Sketch, Stage
from torchrepro.shared.logs.watch_log import CallSite
from torchrepro.shared.messages.stacks import Stack

CHANGED = "changed"
_MOST_ERROR_LINES = 6
_LONGEST = 100
_OF_PARAMETERS = (Stage.START, Stage.UNCLIPPED, Stage.GRADIENT, Stage.WEIGHTS, Stage.BUFFER)
_FORWARD = (Stage.RESULT, Stage.PADDING, Stage.LOSS)


def as_check(held: Held, program: str) -> Checked:
    """So that its gaps are listed and accepted as those of any check."""
    tie, ties = Reason.NEAR_TIES, held.meeting.ties
    waived = (WaivedRuns("backward", tie.key, tie.value, ties),) * bool(ties)
    version = next(filter(None, (each.torch for each in held.own.processes)), None)
    points = Coverage(
        held.meeting.points,
        held.meeting.points,
        unchecked=coverage.grouped(held.gaps),
        waived=waived,
    )
    stack, ranks = Stack(version) if version else None, len(held.own.ranks)
    steps = held.meeting.steps
    return Checked(program, stack, (), held.own.ending, (), None, points, steps, steps, ranks)


def of_held(held: Held, checked: Checked, trusted: str) -> Answer:
    status, cause = held.status(has_gaps=bool(checked.coverage.gaps)), held.cause
    items = [of_cause(cause, held.meeting.effects)] if cause else []
    items += [of_ending(held.own.ending)] if held.now_fails else []
    if status is Exit.OK:
        verdict = f"safe: the same up to rounding in {text.counted(held.meeting.steps, 'step')}"
    elif status is Exit.FAILED:
        verdict = f"not safe: {items[0].title}"
    else:
        verdict = f"nothing can be said, as {held.doubt or checked.gap}"
    remarks = [*answers.accepted(checked), *_remarks(held), *answers.unchecked(checked.coverage)]
    commands = f"{checked.program} against {trusted}"
    if len(commands) > _LONGEST:
        commands, remarks = "the run", [("run", checked.program), ("against", trusted), *remarks]
    return Answer(f"{commands}: {verdict}", items, remarks)


def _remarks(held: Held) -> Iterator[tuple[str, str]]:
    found = held.meeting
    for is_padding, words in ((False, "inside the step"), (True, "in padded rows")):
        own = (e.own for e in found.harmless.values() if e.own.stage in _FORWARD)
        names = [meetings.title(e) for e in own if (e.stage is Stage.PADDING) == is_padding]
        if names:
            yield "harmless", f"{answers.some(list(dict.fromkeys(names)))}: differs only {words}"
    if not held.has_dropout:
        yield "dropout", "off in both runs, whose masks may differ; its rates were compared"
    if found.points:
        more = "; --steps follows more" if held.trusted.ending.stopped and not held.cause else ""
        extent = f"{text.counted(found.points, 'tensor')} in {text.counted(found.steps, 'step')}"
        yield "compared", f"{extent}, allowing for the rounding of {found.format}{more}"
    if held.own.cut_steps:
        yield "left out", "later calls of a model that is not being trained"


def of_cause(cause: Cause, effects: int = 0) -> Item:
    rows = [
        ("what", cause.detail),
        *(("" if number else "pattern", each) for number, each in enumerate(cause.patterns)),
        ("this run", _where(cause.own)),
        ("trusted", _where(cause.trusted)),
        ("in", f"step {cause.own.step + 1}"),
        ("effects", f"{text.counted(effects, 'more tensor')} in that step" if effects > 0 else ""),
    ]
    is_of_the_run = cause.symptom in (Symptom.WEIGHTS, Symptom.DATA)
    if cause.symptom is Symptom.WEIGHTS:
        rows.insert(0, ("first", cause.own.name))
    title = f"{'it' if is_of_the_run else meetings.title(cause.own)} {cause.symptom.value}"
    return Item(title, cause.own.place, [each for each in rows if each[1]])


def _where(sketch: Sketch) -> str:
    return "; ".join(filter(None, [sketch.place.line, sketch.place.inside, sketch.source]))


def of_ending(ending: Ending) -> Item:
    if ending.failure is None:
        return Item(f"it {ending.words}")
    lines = text.uncoloured(ending.failure.message).splitlines()
    first, *rest = (line.strip() for line in lines if line.strip())
    rows = [("error", first), *(("", each) for each in rest[:_MOST_ERROR_LINES])]
    return Item("it raises", ending.failure.place, rows)


def for_json(held: Held, checked: Checked, trusted: str) -> dict[str, Any]:
    findings = [cause_for_json(held.cause)] if held.cause else []
    findings += [ending_for_json(held.own.ending)] if held.now_fails else []
    status = held.status(has_gaps=bool(checked.coverage.gaps))
    return {
        **report.for_json(checked),
        "status": int(status),
        "doubt": held.doubt or (checked.gap if checked.coverage.gaps else None),
        "findings": findings,
        "against": {
            "command": trusted,
            "ending": held.trusted.ending.words,
            "precision": held.meeting.format,
            "dropout": held.has_dropout,
            "used": round(held.meeting.closest, 3),
        },
    }


def cause_for_json(cause: Cause) -> dict[str, Any]:
    own, is_parameter = cause.own, cause.own.stage in _OF_PARAMETERS
    module = own.name.rpartition(".")[0] if is_parameter else own.name
    return {
        **without_a_case(own.source.partition(",")[0] or meetings.title(own), own.place, CHANGED),
        "module": None if own.stage is Stage.LOSS else module,
        "parameter": own.name if is_parameter else None,
        "trusted_line": cause.trusted.place.line,
        "symptom": cause.symptom.value,
        "detail": cause.detail,
        "patterns": list(cause.patterns),
        "step": own.step + 1,
    }


def without_a_case(operator: str | None, place: CallSite | None, outcome: str) -> dict[str, Any]:
    own = {"outcome": outcome, "case": None, "advisory": None, "new": True}
    return {"operator": operator, **report.place_for_json(place), **own}


def ending_for_json(ending: Ending) -> dict[str, Any]:
    failure = ending.failure
    outcome = "crash" if ending.status < 0 else "error"
    found = without_a_case(None, failure.place if failure else None, outcome)
    return {**found, "symptom": ending.words, "detail": failure and failure.message}
