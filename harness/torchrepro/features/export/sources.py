"""The parts of an exported script: its preamble, a case's file, and the modules that it needs."""

import ast
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from torchrepro.services import case_files, files
from torchrepro.services.execution.connection import BOOT
from torchrepro.services.execution.runner import Job
from torchrepro.shared.messages.tasks import FlagCode

_HARNESS = BOOT.parents[2]


@dataclass(frozen=True)
class Preamble:
    """The first lines of a script, which set its process up as the cell's was."""

    job: Job
    header: str
    flags: FlagCode
    timeout: float | None

    def environment(self, more: Mapping[str, str] | None = None) -> list[str]:
        env = {**(more or {}), **self.job.variables}
        if self.job.case.is_script and self.job.mode.device == "cpu":
            env["CUDA_VISIBLE_DEVICES"] = ""  # A plain script picks its own device.
        return ["import os", f"os.environ.update({env!r})"] if env else []

    def settings(self, *, with_attention: bool) -> list[str]:
        lines = list(self.flags.cell)
        if with_attention or self.job.variant.attention:
            lines += self.flags.attention
        if self.job.mode.device == "cpu":
            lines.append(f"torch.set_num_threads({self.job.variant.threads})")
        if self.timeout:
            lines.append("import faulthandler")
            lines.append(f"faulthandler.dump_traceback_later({self.timeout}, exit=True)")
        return lines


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


def imported_modules(source: str, case_path: Path) -> dict[str, str]:
    """The sources of the harness's and the user's own modules that `source` needs, by name."""
    found: dict[str, str] = {}
    waiting = [source]
    for text in waiting:
        for name in case_files.imports(ast.parse(text)):
            if name not in found and (path := _own_module(name) or neighbour(name, case_path)):
                found[name] = files.read_source(path)
                waiting.append(found[name])
    return dict(sorted(found.items()))


def _own_module(name: str) -> Path | None:
    path = _HARNESS.joinpath(*name.split("."))
    places = (path / "__init__.py", path.with_suffix(".py"))
    is_own = name.partition(".")[0] == "torchrepro"
    return next((each for each in places if is_own and each.is_file()), None)


def neighbour(module: str, case_path: Path) -> Path | None:
    """The user's own module of that name, found as the harness finds it."""
    places = (folder / f"{module}.py" for folder in (case_path.parent, Path.cwd()))
    return next((each for each in places if each.is_file()), None)
