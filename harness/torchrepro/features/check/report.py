"""A check's answer for a terminal, for a pull request, and as JSON."""

from typing import Any

from torchrepro.features.check.answers import Answer, Item, Rows, remedy
from torchrepro.model import markdown, text
from torchrepro.model.call_cases import findings as cases
from torchrepro.model.programs.checks import Checked, Finding
from torchrepro.model.programs.coverage import CheckedKernel, Coverage
from torchrepro.shared.codec import encode
from torchrepro.shared.logs.check_log import NonFinite
from torchrepro.shared.logs.watch_log import CallSite

FORMAT = 1
_LONGEST = 200
_MOST_ITEMS = 10
_MOST_ITEMS_IN_MARKDOWN = 3


def for_terminal(answer: Answer) -> str:
    lines = [answer.headline[: 2 * _LONGEST]]
    for item in answer.items[:_MOST_ITEMS]:
        where = f"{item.place.line}  {item.place.code}" if item.place else ""
        lines += ["", f"  {item.title[:_LONGEST]}    {where}".rstrip(), *_table(item.rows, "    ")]
    if more := answer.items[_MOST_ITEMS:]:
        lines += ["", f"  and {len(more)} more, which --json lists"]
    if answer.remarks:
        lines += ["", *_table(answer.remarks, "  ")]
    return text.printable("\n".join(lines))


def for_markdown(answer: Answer) -> str:
    """All but the first findings is folded, so that it fits a first screen."""
    shown, more = answer.items[:_MOST_ITEMS_IN_MARKDOWN], answer.items[_MOST_ITEMS_IN_MARKDOWN:]
    parts = [f"**{markdown.code(answer.headline[: 2 * _LONGEST])}**", *map(_item, shown)]
    rest = [(each.place.line if each.place else "", each.title) for each in more[:50]]
    if folded := [*rest, *answer.remarks]:
        summary = f"{len(more)} more, and details" if more else "Details"
        block = markdown.block("\n".join(_table(folded, "")))
        parts.append(f"<details><summary>{summary}</summary>\n\n{block}\n\n</details>")
    return "\n\n".join(parts)


def _item(item: Item) -> str:
    where = f" at {markdown.code(item.place.line)}" if item.place else ""
    rows = [f"  - {name}: {markdown.code(value[:_LONGEST])}" for name, value in item.rows if name]
    return "\n".join([f"- {markdown.code(item.title[:_LONGEST])}{where}", *rows])


def _table(rows: Rows, indent: str) -> list[str]:
    def cut(name: str, value: str) -> str:
        return value if len(value) <= _LONGEST or name == "again" else value[: _LONGEST - 3] + "..."

    return [indent + line for line in text.table([[k, cut(k, v)] for k, v in rows])]


def for_json(checked: Checked) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "program": checked.program,
        "status": int(checked.status),
        "doubt": checked.doubt,
        "stack": encode(checked.stack),
        "other_python": checked.other_python,
        "devices": list(checked.devices),
        "compiled": checked.may_have_compiled,
        "ending": checked.ending.words,
        "findings": [finding_for_json(each) for each in checked.findings],
        "harmless": [finding_for_json(each) for each in checked.harmless],
        "accepted": [finding_for_json(each) for each in checked.accepted],
        "non_finite": checked.non_finite and _non_finite(checked.non_finite),
        "reached": sorted(each.known.case for each in checked.reached),
        "coverage": _coverage(checked.coverage),
        "kernels": [_kernel(each) for each in checked.kernels],
        "steps": checked.steps,
        "watched_steps": checked.watched_steps,
        "processes": checked.processes,
    }


def _kernel(kernel: CheckedKernel) -> dict[str, Any]:
    return {
        "operator": kernel.operator,
        "line": kernel.place.line,
        **encode(kernel.provenance),
        "basis": kernel.evidence.basis.value,
        "held_to": kernel.evidence.name,
        "faulty": kernel.is_faulty,
    }


def _non_finite(found: NonFinite) -> dict[str, Any]:
    origin = found.origin
    return {
        "what": found.what.value,
        "value": found.value,
        "step": found.step + 1,
        "cause": origin.cause.value,
        "operator": origin.operator,
        **place_for_json(origin.place),
        "dtype": origin.dtype,
        "magnitude": origin.magnitude,
        "remedy": remedy(origin),
        "recovered": found.is_recovered,
    }


def _coverage(coverage: Coverage) -> dict[str, Any]:
    rows = [
        {
            "operator": each.operator,
            "reason": each.why.words,
            "why": each.why.reason.key,
            "calls": each.calls,
            "gap": each.why.reason.is_gap,
            "line": each.place and each.place.line,
            "accepted": each.is_accepted,
        }
        for each in coverage.unchecked
    ]
    return {**encode(coverage), "unchecked": rows}


def place_for_json(place: CallSite | None) -> dict[str, Any]:
    return {"line": place and place.line, "module": place and place.module}


def finding_for_json(finding: Finding) -> dict[str, Any]:
    found, known = finding.investigation, finding.known
    return {
        "operator": finding.operator,
        "function": finding.place.within,
        **place_for_json(finding.place),
        "backward": finding.place.backward,
        "outcome": finding.judgement.outcome.value,
        "symptom": cases.symptom(finding.judgement),
        "detail": finding.detail,
        "reaches": finding.reach.value,
        "step": None if finding.step is None else finding.step + 1,
        "ranks": list(finding.ranks),
        "trigger": cases.trigger(found) if found and found.trigger else None,
        "workarounds": list(found.workarounds) if found else [],
        "case": finding.case,
        "case_fails": finding.case_fails,
        "needs_values": bool(found and found.needs_values),
        "advisory": known and known.case,
        "found_in": known and known.found_in,
        "fixed_in": known and known.fixed_in,
        "relation": finding.judgement.relation and finding.judgement.relation.key,
        "harms": finding.judgement.harm or None,
        "fails_interpreted": finding.fails_interpreted,
        "package": finding.kernel and finding.kernel.provenance.package,
        "version": finding.kernel and finding.kernel.provenance.version,
    }
