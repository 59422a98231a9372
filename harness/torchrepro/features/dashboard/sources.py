"""What a case's file says of it, read without importing it."""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchrepro.model.errors import UserError
from torchrepro.services import catalog, files
from torchrepro.services.execution import machine

_MOST_BYTES = 256 << 10
_DTYPE_WORDS = {
    "float16": r"\bfloat16|\.half\b",
    "bfloat16": r"bfloat16",
    "float64": r"float64|\.double\b",
    "complex": r"complex|\bc(?:float|double)\b",
    "integer": r"\bu?int(?:8|16|32|64)\b",
}


@dataclass(frozen=True)
class CaseSource:
    code: str
    hash: str
    bundled: bool
    path: str | None
    """From the working folder, if it lies there."""
    trigger: str | None = None
    family: str | None = None
    differs: str | None = None
    workaround: str | None = None
    report: str | None = None
    symptom: tuple[str, ...] = ()

    @property
    def dtypes(self) -> set[str]:
        """Those that it names. A case that names none uses float32."""
        return {name for name, words in _DTYPE_WORDS.items() if re.search(words, self.code)}


class Library:
    """Only bundled and named files: a results file cannot make the site publish another."""

    def __init__(self, words: Sequence[str] = ()) -> None:
        self.bundled = catalog.bundled()
        named = [path for each in catalog.resolve(words) for path in each.files()] if words else []
        self._paths = {"/".join(p.parts[-2:]): p for p in [*self.bundled.values(), *named]}

    def find(self, case: str, file: str | None) -> CaseSource | None:
        path = self._paths.get(file or "")
        return self.read(case, path) if path else None

    def read(self, case: str, path: Path) -> CaseSource | None:
        try:
            if path.stat().st_size > _MOST_BYTES:
                return None
            code, digest = (
                machine.redactor().source(files.read_source(path)),
                catalog.source_hash(path),
            )
        except (OSError, UserError):
            return None
        name = case.rpartition("/")[2]
        near = str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else None
        return CaseSource(
            code, digest, self.bundled.get(name) == path, near, **_described(code, name)
        )


def _described(code: str, name: str) -> dict[str, Any]:
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        for node in ast.parse(code).body:
            if isinstance(node, ast.FunctionDef) and node.name == name:
                given = {
                    keyword.arg: _strings(keyword.value)
                    for call in node.decorator_list
                    if isinstance(call, ast.Call)
                    for keyword in call.keywords
                }
                words = {key: "".join(each) or None for key, each in given.items()}
                return {
                    "trigger": ast.get_docstring(node),
                    "report": words.get("source"),
                    "symptom": given.get("symptom", ()),
                    **{key: words.get(key) for key in ("family", "differs", "workaround")},
                }
    return {}


def _strings(node: ast.expr) -> tuple[str, ...]:
    """A literal string, or a list of them."""
    members = node.elts if isinstance(node, (ast.Tuple, ast.List)) else [node]
    values = [each.value for each in members if isinstance(each, ast.Constant)]
    return tuple(each for each in values if isinstance(each, str))
