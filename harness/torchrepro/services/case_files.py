"""Telling a case file from any other Python file, without running it."""

from __future__ import annotations

import ast
import itertools
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchrepro.services import files
from torchrepro.shared.messages.case_info import CaseInfo

_IMPORTS_TORCHREPRO = re.compile(r"^[ \t]*(from|import)[ \t]+torchrepro\b", re.MULTILINE)
_SAYS_CASE = re.compile(r"\bcase\b")


def has_case_name(path: Path) -> bool:
    return path.name.startswith("case_") and path.suffix == ".py"


def candidates(folder: Path) -> list[Path]:
    """Every `case_*.py` under a folder, but for hidden folders and installed packages."""
    found: list[Path] = []
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(
            name
            for name in folders
            if not name.startswith(".")
            and name not in ("node_modules", "site-packages")
            and not Path(parent, name, "pyvenv.cfg").exists()
        )
        found += filter(has_case_name, (Path(parent, name) for name in sorted(names)))
    return found


def is_case_file(path: Path) -> bool:
    """Whether the file declares cases. Any other Python file is a plain script."""
    try:
        source = files.decoded(path.read_bytes(), errors="replace")
    except OSError:
        return True  # Loading it will give the reason.
    # This is the usual form. It is found even in a file that does not parse, such as one in UTF-16,
    # so that loading it can say what is wrong.
    if _IMPORTS_TORCHREPRO.search(source) and _SAYS_CASE.search(source):
        return True
    tree = parsed(path)
    decorated = [
        node
        for node in tree.body
        if isinstance(node, ast.FunctionDef)
        and node.decorator_list
        and not node.name.startswith("test")
    ]
    # The decorator may come from an installed package, whose source is not at hand.
    taking_make = [node for node in decorated if "make" in (a.arg for a in node.args.args[:1])]
    if _imports_of_decorators(tree, taking_make).body:
        return True
    if not has_case_name(path):
        tree = _imports_of_decorators(tree, decorated)  # A script may import a case file too.
    return _reaches_case(path, tree, path.parent, set())


def is_helper(path: Path) -> bool:
    """Whether a neighbouring `case_*.py` imports it, so that it need hold no case of its own."""
    return any(path.stem in imports(parsed(each)) for each in path.parent.glob("case_*.py"))


def _reaches_case(path: Path, tree: ast.Module, folder: Path, seen: set[Path]) -> bool:
    """Whether it takes `case` from torchrepro, itself or through the user's own modules."""
    seen.add(path)
    names = list(imports(tree))
    if "torchrepro" in names:
        source = files.decoded(path.read_bytes(), errors="replace")
        if "torchrepro.*" in names or _SAYS_CASE.search(source):
            return True
    # A case file is loaded with its folder and the working folder on the path.
    roots = {folder, Path.cwd(), path.parent}
    stems = [root.joinpath(*name.split(".")) for name in names for root in roots]
    modules = [each for stem in stems for each in (Path(f"{stem}.py"), stem / "__init__.py")]
    return any(
        _reaches_case(each, parsed(each), folder, seen)
        for each in modules
        if each not in seen and each.is_file()
    )


def _imports_of_decorators(tree: ast.Module, functions: list[ast.FunctionDef]) -> ast.Module:
    used = {
        re.split(r"\W", ast.unparse(each))[0] for node in functions for each in node.decorator_list
    }
    found: list[ast.stmt] = [
        node
        for node in ast.walk(tree)
        if isinstance(node, (ast.Import, ast.ImportFrom))
        and used
        and any((each.asname or each.name).partition(".")[0] in {*used, "*"} for each in node.names)
    ]
    return ast.Module(found, [])


def imports(tree: ast.AST) -> Iterator[str]:
    """The dotted name of each module that the code may import as it runs, and of its packages."""
    waiting = [tree]
    for node in waiting:
        if isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test):
            waiting += node.orelse
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                name = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".")
                yield from itertools.accumulate(name.split("."), "{}.{}".format)
        else:
            waiting += (
                each for each in ast.iter_child_nodes(node) if not isinstance(each, ast.expr)
            )


def parsed(path: Path, code: str | None = None) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The file may be no business of ours.
            return ast.parse(code or path.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.Module([], [])


def as_written(path: Path, name: str, code: str | None = None) -> CaseInfo:
    """What a case's docstring and decorator say in literal text. Loading it would need torch.

    `code` is read in place of the file, as after redaction.
    """
    facts: dict[str, Any] = {}
    for node in parsed(path, code).body:
        if isinstance(node, ast.FunctionDef) and node.name == name:
            calls = [each for each in node.decorator_list if isinstance(each, ast.Call)]
            given = {each.arg: _strings(each.value) for call in calls for each in call.keywords}
            facts = {"trigger": ast.get_docstring(node) or "", "symptom": given.get("symptom", ())}
            for key in ("source", "family", "differs", "workaround"):
                facts[key] = "".join(given.get(key, ())) or None
            facts["kind"] = "".join(given.get("kind", ())) or CaseInfo.kind
    return CaseInfo(name, str(path), "", (), **facts)


def _strings(node: ast.expr) -> tuple[str, ...]:
    """A literal string, or a list of them."""
    members = node.elts if isinstance(node, (ast.Tuple, ast.List)) else [node]
    values = [each.value for each in members if isinstance(each, ast.Constant)]
    return tuple(each for each in values if isinstance(each, str))
