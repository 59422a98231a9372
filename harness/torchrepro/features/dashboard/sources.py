"""What a case's file says of it, read without importing it."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torchrepro.model.errors import UserError
from torchrepro.services import catalog, files

_MOST_BYTES = 256 << 10


@dataclass(frozen=True)
class Source:
    code: str
    hash: str
    bundled: bool
    path: str | None
    """From the working folder, if it lies there."""
    trigger: str | None = None
    family: str | None = None
    differs: str | None = None
    workaround: str | None = None


class Library:
    """Only bundled and named files: a results file cannot make the site publish another."""

    def __init__(self, words: Sequence[str] = ()) -> None:
        self.bundled = catalog.bundled()
        named = [path for each in catalog.resolve(words) for path in each.files()] if words else []
        self._paths = {"/".join(p.parts[-2:]): p for p in [*self.bundled.values(), *named]}

    def find(self, case: str, file: str | None) -> Source | None:
        if (path := self._paths.get(file or "")) is None:
            return None
        try:
            code = files.read_text(path, _MOST_BYTES, errors="replace")
            digest = catalog.source_hash(path)
        except UserError:
            return None
        name = case.rpartition("/")[2]
        near = str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else None
        return Source(code, digest, self.bundled.get(name) == path, near, **_described(code, name))


def _described(code: str, name: str) -> dict[str, str | None]:
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        for node in ast.parse(code).body:
            if isinstance(node, ast.FunctionDef) and node.name == name:
                return {"trigger": ast.get_docstring(node)} | {
                    keyword.arg: str(keyword.value.value)
                    for call in node.decorator_list
                    if isinstance(call, ast.Call)
                    for keyword in call.keywords
                    if keyword.arg in ("family", "differs", "workaround")
                    and isinstance(keyword.value, ast.Constant)
                    and keyword.value.value
                }
    return {}
