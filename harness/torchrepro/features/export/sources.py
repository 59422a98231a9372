"""Reading Python source for an exported script: a case's file, and the worker's own modules."""

from __future__ import annotations

import ast
import tokenize
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torchrepro.services.execution.connection import BOOT

WORKER = BOOT.parent


def read(path: Path) -> str:
    with tokenize.open(path) as file:
        return file.read()


def constant(module: str, name: str) -> Any:
    """A worker module's literal, without importing torch."""
    for node in ast.parse(read(WORKER / f"{module}.py")).body:
        if isinstance(node, ast.Assign) and name in defined_by(node):
            return ast.literal_eval(node.value)
    raise LookupError(name)


def names_in(nodes: Iterable[ast.AST]) -> set[str]:
    return {each.id for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)}


def defined_by(node: ast.stmt) -> set[str]:
    if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
        return {node.name}
    if isinstance(node, (ast.Import, ast.ImportFrom)):
        return {(each.asname or each.name).partition(".")[0] for each in node.names}
    if isinstance(node, (ast.Assign, ast.AnnAssign)):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        if all(isinstance(each, (ast.Name, ast.Tuple)) for each in targets):
            return names_in(targets)
    return set()


def is_docstring(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def is_future(node: ast.stmt) -> bool:
    return isinstance(node, ast.ImportFrom) and node.module == "__future__"


def is_main_guard(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and "__name__" in names_in([node.test])


def imported(node: ast.AST) -> list[str]:
    """The modules that an import statement names."""
    if isinstance(node, ast.Import):
        return [each.name for each in node.names]
    return [node.module or ""] if isinstance(node, ast.ImportFrom) else []


def neighbour(module: str, case_path: Path) -> Path | None:
    """The user's own module of that name, found as the harness finds it."""
    places = (folder / f"{module}.py" for folder in (case_path.parent, Path.cwd()))
    return next((each for each in places if each.is_file()), None)
