"""The gate's answer, in words and as JSON."""

from collections.abc import Iterator, Sequence
from typing import Any

from torchrepro.features.check import answers, report
from torchrepro.features.check.against_answers import (
    CHANGED,
    cause_for_json,
    ending_for_json,
    of_cause,
    of_ending,
    without_a_case,
)
from torchrepro.features.check.answers import Answer, Item
from torchrepro.model import text
from torchrepro.model.errors import Exit
from torchrepro.model.programs.checks import Finding
from torchrepro.model.programs.followed_runs import Followed, FollowedRun
from torchrepro.model.programs.gates import Gate
from torchrepro.model.programs.meetings import meetings
from torchrepro.shared.codec import encode
from torchrepro.shared.logs.lockstep_log import Divergence, LocatedCall, Part
from torchrepro.shared.messages.outcomes import FaultKind

_MOST_NAMED = 4
_OTHER_DATA = "its inputs vary from run to run, so both stacks were given the same ones"
_PARTS = {
    Part.INPUT: "gets other inputs",
    Part.RESULT: "gives another result",
    Part.LOSS: "starts from another loss",
    Part.GRADIENT: "gives another gradient",
    Part.WEIGHTS: "gives other weights",
}
_DIFFERENCES = {
    FaultKind.NAN: "has NaN on the new stack, and not on the old",
    FaultKind.LACKS_NAN: "has NaN on the old stack, and not on the new",
}


def of_gate(gate: Gate, stack_words: Sequence[str] = ()) -> Answer:
    items = [of_ending(gate.new.ending)] if gate.now_fails else []
    items += answers.of_findings(gate.new_faults, stack_words)
    items += [of_cause(gate.cause)] if gate.cause else []
    items += map(_of_divergence, gate.changes)
    if gate.new.non_finite and gate.new.non_finite.is_failure:
        items.append(answers.of_non_finite(gate.new.non_finite))
    remarks = [*_packages(gate), *_other_changes(gate), *answers.accepted(gate.new)]
    remarks += answers.unchecked(gate.new.coverage)
    if gate.status is Exit.FAILED and gate.doubt and not gate.now_fails:
        remarks.insert(0, ("incomplete", gate.doubt))
    stacks = f" from {answers.versions(gate.old)} to {answers.versions(gate.new)}"
    stacks = stacks if gate.old.stack and gate.new.stack else ""
    return Answer(f"{gate.new.program}{stacks}: {_verdict(gate)}", items, remarks)


def _verdict(gate: Gate) -> str:
    if gate.status is Exit.OK:
        results = "the same results" if gate.has_same_results else "no change in what was compared"
        return f"safe: no new fault among {gate.new.coverage.checked:,} calls, and {results}"
    if gate.status is not Exit.FAILED:
        return f"nothing can be said, as {gate.doubt}"
    counts = {
        "it now fails": gate.now_fails,
        "it now turns to NaN or Inf": gate.now_non_finite,
        text.counted(len(gate.new_faults), "new faulty call"): gate.new_faults,
        f"results change in {meetings.title(gate.cause.own) if gate.cause else ''}": gate.cause,
        f"results change at {text.counted(len(gate.changes), 'line')}": gate.changes,
    }
    return "not safe: " + ", ".join(words for words, holds in counts.items() if holds)


def symptom(divergence: Divergence) -> str:
    return _PARTS[Part.RESULT if divergence.origin else divergence.part]


def difference(divergence: Divergence) -> str:
    return f"{divergence.name} {_DIFFERENCES.get(divergence.fault.kind, divergence.fault.words)}"


def _of_divergence(divergence: Divergence) -> Item:
    site = divergence.blamed
    rows = [
        ("in", answers.context_of(site.place, divergence.step)),
        ("what", difference(divergence)),
        ("", divergence.detail.partition("\n")[0]),
        ("seen at", divergence.site.place.line if divergence.origin else ""),
        ("why", divergence.options or "neither kernel is faulty by its own release's rules"),
    ]
    return Item(f"{site.operator} {symptom(divergence)}", site.place, [e for e in rows if e[1]])


def _packages(gate: Gate) -> Iterator[tuple[str, str]]:
    """torch's own libraries move with it."""
    changes = sorted(gate.packages, key=lambda each: each.name.startswith(("nvidia-", "cuda-")))
    rows = {
        "packages": [f"{e.name} {e.old} to {e.new}" for e in changes if e.old and e.new],
        "only old": [each.name for each in changes if not each.new],
        "only new": [each.name for each in changes if not each.old],
    }
    for start in range(0, len(rows["packages"]), _MOST_NAMED):
        yield "" if start else "packages", ", ".join(rows["packages"][start : start + _MOST_NAMED])
    yield from ((k, answers.some(rows[k])) for k in ("only old", "only new") if rows[k])
    if not changes:
        yield "packages", "the same on both stacks"


def _other_changes(gate: Gate) -> Iterator[tuple[str, str]]:
    def faults(findings: Sequence[Finding]) -> str:
        return answers.some([f"{each.operator} at {each.place.line}" for each in findings])

    if gate.fixed:
        yield "fixed", faults(gate.fixed)
    if not gate.old.ending.is_clean and gate.new.ending.is_clean:
        yield "before", f"on the old stack it {gate.old.ending.words}"
    if both := [each for each in gate.new.findings if gate.is_on_both(each)]:
        yield "faulty on both", faults(both)
    if gate.new.harmless:
        yield "harmless", faults(gate.new.harmless)
    for warning in gate.new_warnings[:_MOST_NAMED]:
        where = f" at {warning.line}" if warning.line else ""
        yield "new warning", f"{warning.category}{where}: {' '.join(warning.text.split())}"
    if (followed := gate.followed) is None:
        return
    for each in followed.backends()[:_MOST_NAMED]:
        yield (
            "backend",
            f"{each.site.operator} at {each.site.place.line}: {each.old} to {each.new}",
        )
    for slow in followed.slower()[:_MOST_NAMED]:
        times = f"{text.seconds(slow.reading.old)} to {text.seconds(slow.reading.new)}"
        yield "slower", f"{slow.site.operator} at {slow.site.place.line}: {times}"
    groups: dict[str, dict[str, None]] = {}
    for check in followed.unsettled:
        site, reason = check.divergence.blamed, check.unchecked
        if reason and (check.divergence.is_from_outside or not reason.is_gap):
            why = _OTHER_DATA if reason.is_gap else reason.value
            groups.setdefault(why, {})[f"{site.operator} at {site.place.line}"] = None
    for why, names in groups.items():
        yield "not compared", f"{answers.some(list(names))}: {why}"
    if followed.follower.calls:
        steps = f" in {text.counted(followed.lead.steps, 'step')}" if followed.lead.steps else ""
        more = "; --steps follows more" if followed.lead.is_cut else ""
        yield "followed", f"{text.counted(followed.follower.calls, 'call')}{steps}{more}"


def for_json(gate: Gate) -> dict[str, Any]:
    findings = [
        {**report.finding_for_json(each), "new": gate.is_new(each)} for each in gate.new.findings
    ]
    ending = [ending_for_json(gate.new.ending)] if gate.now_fails else []
    followed, causes = gate.followed, [cause_for_json(gate.cause)] if gate.cause else []
    seen = followed or Followed(FollowedRun(), FollowedRun())
    return {
        **report.for_json(gate.new),
        "status": int(gate.status),
        "doubt": gate.doubt,
        "old": report.for_json(gate.old),
        "findings": [*ending, *findings, *causes, *map(_divergence, gate.changes)],
        "packages": encode(gate.packages),
        "fixed": [report.finding_for_json(each) for each in gate.fixed],
        "warnings": encode(gate.new_warnings),
        "backends": [{**_located(e.site), "old": e.old, "new": e.new} for e in seen.backends()],
        "slower": [
            {**_located(each.site), "old_s": each.reading.old, "new_s": each.reading.new}
            for each in seen.slower()
        ],
        "not_compared": [
            {
                "operator": e.divergence.blamed.operator,
                **report.place_for_json(e.divergence.blamed.place),
                "reason": encode(e.unchecked),
            }
            for e in seen.unsettled
        ],
        "followed": followed and {"calls": followed.follower.calls, "steps": followed.lead.steps},
    }


def _located(site: LocatedCall) -> dict[str, str]:
    return {"operator": site.operator, "line": site.place.line}


def _divergence(divergence: Divergence) -> dict[str, Any]:
    found = without_a_case(divergence.blamed.operator, divergence.blamed.place, CHANGED)
    words = {"symptom": symptom(divergence), "detail": difference(divergence)}
    return {**found, **words, "step": divergence.step + 1}
