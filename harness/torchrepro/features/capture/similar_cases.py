"""The bundled cases that share a captured failure's symptom."""

from __future__ import annotations

import ast
import contextlib
from pathlib import Path

from torchrepro.model.advisories import symptoms
from torchrepro.model.call_cases import recorded
from torchrepro.model.programs.recordings import CallEnding, FailedCall
from torchrepro.services import advisory_files, catalog
from torchrepro.shared.codec import decode
from torchrepro.shared.messages.case_info import CaseInfo

_MOST = 4
_FIELDS = ("symptom", "family", "seen", "workaround")


def lines(failure: FailedCall | None) -> list[str]:
    """A line for each, those of the same operator first."""
    if failure is None:
        return []
    words = "y has NaN" if failure.ending is CallEnding.NAN else failure.message
    found = symptoms.matching(words, (_read(*each) for each in catalog.bundled().items()))
    name, family = recorded.name(failure.call), recorded.family(failure.call)
    if failure.ending in (CallEnding.NAN, CallEnding.DIED):  # These mean little across families.
        found = [case for case in found if case.family == family]
        found = [case for case in found if name in case.name] or found
    found.sort(key=lambda case: (name not in case.name, case.family != family))
    shown = [f"{case.name}: {case.trigger}" for case in found[:_MOST]]
    return [*shown, f"and {len(found) - _MOST} more"] if len(found) > _MOST else shown


def _read(name: str, path: Path) -> CaseInfo:
    """This reads the file's text, since loading every case would wait for torch."""
    facts = {"name": name, "path": str(path), "source_hash": "", "variants": []}
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.FunctionDef) and node.name == name:
                facts["trigger"] = " ".join((ast.get_docstring(node) or "").split())
                for each in (k for d in node.decorator_list for k in getattr(d, "keywords", ())):
                    if each.arg in _FIELDS:
                        value = ast.literal_eval(each.value)
                        facts[each.arg] = list(value) if isinstance(value, tuple) else value
    return advisory_files.with_seen(decode(CaseInfo, facts, strict=True))
