"""How advisories read: in a terminal, and as JSON."""

import itertools
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from torchrepro.model import text
from torchrepro.model.advisories.questions import AdvisoryAnswer, VersionQuery
from torchrepro.model.advisories.ranges import Range, Status
from torchrepro.model.advisories.records import Advisory, Versions
from torchrepro.model.cells import signatures

_WIDTH = 120
_HEADINGS = {
    None: "Seen to fail in a published run",
    Status.PRESENT: "Present in a published run",
    Status.LIKELY_PRESENT: "Likely present: not measured here, but seen earlier and not yet fixed",
}


def for_json(answers: Iterable[AdvisoryAnswer]) -> list[dict[str, Any]]:
    """With a question, a fault that is absent is left out, and one that is unknown is not."""
    return [
        {
            "case": answer.advisory.case,
            "source": answer.advisory.source,
            "silent": answer.advisory.is_silent,
            "status": answer.status and answer.status.value,
            "package": answer.advisory.package,
            "trigger": answer.advisory.trigger,
            "workaround": answer.advisory.workaround,
            "ranges": [_range(answer.advisory, *each) for each in answer.ranges],
        }
        for answer in answers
        if not (answer.status and answer.status.is_absent)
    ]


def _range(advisory: Advisory, found: Range, status: Status | None) -> dict[str, Any]:
    def bounds(part: str) -> dict[str, str | None]:
        around = (found.before, found.first, found.last, found.fixed)
        parts = (versions and getattr(versions, part) for versions in around)
        before, first, last, fixed = (
            each and str(each.version if part == "package" else each) for each in parts
        )
        return {
            "introduced": first if before not in (None, first) else None,
            "fixed": fixed if fixed != last else None,
            "passed_before": before,
            "first_seen": first,
            "last_seen": last,
        }

    return {
        **bounds("package" if advisory.package else "torch"),
        "status": status and status.value,
        "variant": found.failures[0].variant,
        "device": found.family.device,
        "compiled": found.family.compiled,
        "modes": found.modes,
        "hardware": found.hardware,
        "not_on": spared_hardware(advisory, found),
        "cudnn": bounds("cudnn") if found.needs_cudnn else None,
        "silent": found.is_silent,
        "matches_report": found.matches_report,
        "failure": failure_of(found),
    }


def spared_hardware(advisory: Advisory, found: Range) -> list[str]:
    """Other hardware, which passed on a release that fails."""
    failed = {(each.variant, each.mode, each.without_cudnn().versions) for each in found.failures}
    passed = {
        each.hardware
        for each in advisory.sightings
        if not each.failure and (each.variant, each.mode, each.without_cudnn().versions) in failed
    }
    return sorted(passed - set(found.hardware))


def failure_of(found: Range, asked: Sequence[Versions] = ()) -> str:
    """On the release that is asked about, or else on the newest that has it."""
    failure = (found.failures_at(asked[-1]) if asked else found.failures)[-1].failure
    return signatures.shown(failure.signature or failure.kind.value) if failure else ""


def where(advisory: Advisory, found: Range) -> str:
    """The device, and what else the fault is known to need."""
    needs = [str(found.family)]
    if found.modes == ["cpu-onednn"]:
        needs.append("oneDNN")
    elif found.modes in (["cpu-native"], ["cuda-native"]):
        needs.append("native")
    elif found.needs_cudnn and not found.family.compiled:
        needs.append("cuDNN")
    if spared_hardware(advisory, found):
        needs.append(" or ".join(found.hardware))
    return ", ".join(needs)


def found_in(found: Range) -> str:
    return f"{found.first}" + ("" if found.before else " or earlier")


def fixed_in(found: Range) -> str | None:
    """Only the part that changed, so that a fix in cuDNN is not put down to torch."""
    fixed = found.fixed
    if fixed and fixed.torch == found.last.torch:
        fixed = fixed._replace(torch=None)
    return fixed and str(fixed)


def for_terminal(answers: Sequence[AdvisoryAnswer], asked: VersionQuery, unseen: int) -> str:
    """`unseen` counts the bundled cases that no published run has seen to fail."""
    by_status = {status: [a for a in answers if a.status is status] for status in (None, *Status)}
    parts = ["\n".join([_headline(answers, asked), *asked.remarks])]
    for status, heading in _HEADINGS.items():
        if group := by_status[status]:
            parts.append("\n".join([f"{heading} ({len(group)}):", *_entries(group, asked.asked)]))
    if unknown := by_status[Status.UNKNOWN]:
        names = textwrap.wrap(", ".join(each.advisory.case for each in unknown), _WIDTH - 2)
        heading = f"Unknown, which is not safe: seen only on other releases ({len(unknown)}):"
        parts.append("\n".join([heading, *(f"  {each}" for each in names)]))
    ending = [f"No published run has seen the other {text.counted(unseen, 'case')} fail."]
    if asked.asked:
        absent, likely = len(by_status[Status.ABSENT]), len(by_status[Status.LIKELY_ABSENT])
        ending.insert(
            0, f"Absent: {absent} as measured, and {likely} inferred from other releases."
        )
    parts.append("\n".join([*ending, "`torchrepro run` measures your own stack and hardware."]))
    return text.printable("\n\n".join(parts))


def _headline(answers: Sequence[AdvisoryAnswer], asked: VersionQuery) -> str:
    if not asked.asked:
        silent = sum(each.advisory.is_silent for each in answers)
        return f"{text.counted(len(answers), 'known fault')}, {silent} of them silent"
    present, likely, unknown = (
        sum(each.status is status for each in answers)
        for status in (Status.PRESENT, Status.LIKELY_PRESENT, Status.UNKNOWN)
    )
    by_package = itertools.groupby(asked.asked, lambda each: each.package and each.package.package)
    stack = " with ".join(
        " or ".join(("torch " if each.torch else "") + str(each) for each in group)
        for _, group in by_package
    )
    faults = text.counted(present, "known fault")
    return f"{stack}: {faults} present, {likely} likely present, {unknown} unknown"


def _entries(answers: Iterable[AdvisoryAnswer], asked: Sequence[Versions]) -> list[str]:
    lines = []
    for answer in answers:
        advisory = answer.advisory
        shown = [r for r, status in answer.ranges if status is None or status.is_present]
        here = [each for each in asked if each.bears_on(shown[0].first)]
        is_silent = any(any(map(r.is_silent_at, here)) if here else r.is_silent for r in shown)
        kind = "silent: wrong values" if is_silent else failure_of(shown[0], here)
        lines.append(f"  {advisory.case}  ({textwrap.shorten(kind, 80, placeholder='...')})")
        rows: dict[str, list[str]] = {}
        for found in shown:
            fix = f"fixed in {fixed_in(found)}" if found.fixed else "no fix known"
            fix += "" if found.matches_report else " (not the report's symptom)"
            row = f"{where(advisory, found)}: found in {found_in(found)}, {fix}"
            rows.setdefault(row, []).append(found.failures[0].variant)
        for row, variants in rows.items():
            is_plain = "reported" in variants or len(rows) == 1
            lines.append(f"    {row}" + ("" if is_plain else f" [{', '.join(variants)}]"))
        if advisory.workaround and any(each.matches_report for each in shown):
            lines.append(f"    way round: {advisory.workaround}")
    return lines
