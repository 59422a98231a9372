"""Which cases share the symptom in an error's text."""

from __future__ import annotations

from collections.abc import Iterable

from torchrepro.model import signatures, text
from torchrepro.protocol import CaseInfo


def matching(error: str, cases: Iterable[CaseInfo]) -> list[CaseInfo]:
    """Cases whose symptom is in the text, or holds it. Those seen to fail come first."""
    words = " ".join(error.lower().split())
    found = [
        case
        for case in cases
        if any(
            signatures.mentions(words, phrase) or (len(words) > 2 and words in phrase)
            for phrase in map(str.lower, case.symptom)
        )
    ]
    return sorted(found, key=lambda case: not case.seen)


def explanation(case: CaseInfo) -> str:
    """A case with its trigger and its known way round."""
    title = case.name + (" (a documented limit)" if case.kind == "limit" else "")
    rows = [
        ["  trigger", case.trigger or "not described"],
        ["  way round", case.workaround or "none known"],
        ["  report", case.source or "none"],
        ["  check", f"torchrepro run {case.name}"],
    ]
    return "\n".join([title, *text.table(rows)])
