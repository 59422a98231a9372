"""How the advice reads: in a terminal, and as JSON."""

import textwrap
from collections.abc import Sequence
from typing import Any

from torchrepro.model import text
from torchrepro.model.advisories import advice
from torchrepro.model.advisories.advice import Advice, ReportedFinding
from torchrepro.model.advisories.effects import Effect
from torchrepro.model.advisories.records import Advisories

_WIDTH = 120
_LISTED = [each for each in Effect if each.title]


def for_json(
    given: Advice, findings: Sequence[ReportedFinding], advisories: Advisories
) -> dict[str, Any]:
    def workaround(finding: ReportedFinding) -> str | None:
        advisory = advisories.by_case.get(finding.advisory or "")
        return "; ".join(finding.workarounds) or (advisory.workaround if advisory else None)

    return {
        "answer": given.answer,
        "sentence": given.sentence,
        "on": given.on and given.on.label,
        "to": given.to and given.to.label,
        "hardware": given.on and given.on.hardware,
        "findings": [
            {
                "operator": each.operator,
                "line": each.line,
                "advisory": each.advisory,
                "fix": advice.fix_of(each, given.moves),
                "workaround": workaround(each),
            }
            for each in findings
        ],
        "moves": [
            {
                "to": move.to.label,
                "verdict": move.verdict,
                "silent": sorted(move.silent),
                "unrecognisable": list(move.hidden),
                **{each.name.lower(): move.cases(each) for each in _LISTED},
            }
            for move in given.moves
        ],
    }


def for_terminal(said: dict[str, Any]) -> str:
    """From the JSON, so that the two cannot differ."""
    lines = [said["sentence"]]
    for each in said["findings"]:
        name = "  ".join(filter(None, [each["advisory"], each["operator"], each["line"]]))
        lines += ["", f"  {name}", f"    {each['fix']}"]
        lines += [f"    way round: {each['workaround']}"] if each["workaround"] else []
    if said["moves"]:
        lines += ["", f"From {said['on']}, as measured on {said['hardware']}:"]
    for move in said["moves"]:
        lines.append(f"  {move['to']}: {move['verdict']}")
        for effect in _LISTED:
            if cases := move[effect.name.lower()]:
                names = (case + " (silent)" * (case in move["silent"]) for case in cases)
                words = f"{effect.title} ({len(cases)}): {', '.join(names)}"
                lines.append("    " + textwrap.shorten(words, _WIDTH, placeholder=" ..."))
        if move["unrecognisable"]:
            lines.append(f"    Brings, unseen by check: {', '.join(move['unrecognisable'])}")
    if said["to"]:
        lines += [
            "",
            "These are known faults only. `torchrepro check` with both stacks tries the move.",
        ]
    return text.printable("\n".join(lines))
