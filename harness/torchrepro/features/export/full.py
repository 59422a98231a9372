"""A case with the worker's own source round it, so that it is run and judged exactly as a cell."""

from __future__ import annotations

import ast
import re
from pathlib import Path
from typing import Any

from torchrepro.codec import encode
from torchrepro.features.export import settings, sources
from torchrepro.model import controls
from torchrepro.services.execution.runner import Job, Settings

_WORKER = "torchrepro.worker"
_PRELUDE = '''\
_parts = types.SimpleNamespace()


def _part(body):
    """Each function below is a module, in a namespace of its own."""
    setattr(_parts, body.__name__[1:], types.SimpleNamespace(**body()))
'''


def script(job: Job, header: str, timeout: float | None, chosen: Settings) -> str:
    path = Path(job.case.path)
    if job.case.is_script:
        return _plain_script(job, header, timeout)
    bundle = _Bundle(path)
    bundle.add("standalone", sources.WORKER / "process" / "standalone.py")
    case = bundle.localised(_without_other_cases(sources.read(path), job.case.name))
    start = ["from __future__ import annotations", "", "import types", *settings.before_torch(job)]
    library = "\n\n".join(["\n".join(start) + "\n", _PRELUDE, *bundle.parts.values()])
    task = "".join(f"        {k!r}: {v!r},\n" for k, v in _task(job, timeout, chosen).items())
    return (
        f"{header}\n# The case starts at line {library.count(chr(10)) + 5}. "
        "What comes before it draws the inputs and judges the outputs.\n"
        f"{library}\n\n{case.strip()}\n\n\n"
        f'if __name__ == "__main__":\n    task = {{\n{task}    }}\n'
        "    _parts.standalone.reproduce(__file__, task)\n"
    )


def _task(job: Job, timeout: float | None, chosen: Settings) -> dict[str, Any]:
    rule = job.variant.control
    return {
        "case": job.case.name,
        "variant": job.variant.name,
        "arguments": dict(job.arguments),
        "mode": encode(job.mode),
        "threads": job.variant.threads,
        "seed": chosen.seed,
        "data": None,
        "timed": rule is not None,
        "check": True,
        "timeout": timeout,
        "control": rule and {**encode(rule), "floor": controls.FLOORS[rule.measure]},
    }


class _Bundle:
    """Modules as functions that return their locals, each after those that it imports."""

    def __init__(self, case_path: Path) -> None:
        self.parts: dict[str, str] = {}
        self._case_path = case_path
        self._started: set[str] = set()

    def add(self, name: str, path: Path) -> str:
        if name not in self._started:
            self._started.add(name)
            source = self.localised(sources.read(path))
            self.parts[name] = f"@_part\ndef _{name}():\n{_indented(source)}\n    return locals()\n"
        return f"_parts.{name}"

    def localised(self, source: str) -> str:
        """With each import of this package, or of the user's own modules, as an assignment."""
        tree, lines = ast.parse(source), source.split("\n")
        nodes = [each for each in ast.walk(tree) if sources.imported(each)]
        nodes += [each for each in tree.body if sources.is_main_guard(each)]
        changes = [(node, self._replacement(node)) for node in nodes if isinstance(node, ast.stmt)]
        for node, new in sorted(changes, key=lambda each: (each[0].lineno, each[0].col_offset))[
            ::-1
        ]:
            if new is not None:
                first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
                before = lines[first].encode()[: node.col_offset].decode()
                after = lines[last].encode()[node.end_col_offset :].decode()
                lines[first : last + 1] = [before + new + after]
        return "\n".join(lines)

    def _replacement(self, node: ast.stmt) -> str | None:
        if sources.is_future(node) or sources.is_main_guard(node):
            return ""
        assert isinstance(node, (ast.Import, ast.ImportFrom))
        found = {each: self._value(node, each.name) for each in node.names}
        if not any(found.values()):
            return None
        statements = []
        for alias, value in found.items():
            node.names = [alias]
            statements.append(
                f"{alias.asname or alias.name} = {value}" if value else ast.unparse(node)
            )
        return "; ".join(statements)

    def _value(self, node: ast.Import | ast.ImportFrom, name: str) -> str | None:
        module = (node.module or "") if isinstance(node, ast.ImportFrom) else name
        member = f".{name}" if isinstance(node, ast.ImportFrom) else ""
        if name == "*":
            return None
        if module == "torchrepro":
            homes = sources.constant("../__init__", "_HOMES")
            if not member:
                public = {k: v for k, v in homes.items() if v.startswith(_WORKER)}
                values = (f"{k}={self._worker(v)}.{k}" for k, v in public.items())
                return f"types.SimpleNamespace({', '.join(values)})"
            module = homes.get(name, "")
        if module.startswith("torchrepro.") and member:
            is_package = _path(module).with_suffix("").is_dir()
            return self._worker(module + member) if is_package else self._worker(module) + member
        path = sources.neighbour(module, self._case_path)
        if path is None or _needs_a_module(sources.read(path)):
            return None
        return self.add(f"own_{module}", path) + member

    def _worker(self, module: str) -> str:
        name = module.rpartition(".")[2]
        return self.add(name, _path(module))


def _path(module: str) -> Path:
    return sources.WORKER.parent.joinpath(*module.split(".")[1:]).with_suffix(".py")


def _needs_a_module(source: str) -> bool:
    """What cannot stand inside a function."""
    return any(
        isinstance(each, ast.Global) or (isinstance(each, ast.alias) and each.name == "*")
        for each in ast.walk(ast.parse(source))
    )


def _indented(source: str) -> str:
    """Lines inside a string stay as they are, unless it is a docstring."""
    tree = ast.parse(source)
    prose = {each.value for each in ast.walk(tree) if isinstance(each, ast.Expr)}
    fixed = {
        number
        for each in ast.walk(tree)
        if isinstance(each, (ast.Constant, ast.JoinedStr)) and each not in prose
        for number in range(each.lineno + 1, (each.end_lineno or 0) + 1)
    }
    lines = enumerate(source.rstrip().split("\n"), 1)
    return "\n".join(
        line if number in fixed or not line else f"    {line}" for number, line in lines
    )


def _without_other_cases(source: str, name: str) -> str:
    """A captured file holds a whole model, of which a report should show one call."""
    tree, lines = ast.parse(source), source.split("\n")
    used = sources.names_in(tree.body) | {name}
    for node in reversed(tree.body):
        decorators = getattr(node, "decorator_list", [])
        if "case" in sources.names_in(decorators) and not sources.defined_by(node) & used:
            del lines[decorators[0].lineno - 1 : node.end_lineno]
    return re.sub(r"\n{4,}(?=[@\w]|\Z)", "\n\n\n", "\n".join(lines))


def _plain_script(job: Job, header: str, timeout: float | None) -> str:
    source = sources.read(Path(job.case.path))
    ends = [each.end_lineno or 0 for each in ast.parse(source).body if sources.is_future(each)]
    lines, at = source.split("\n"), max(ends, default=0)
    own = [*settings.before_torch(job), "import torch", *settings.flags(job, with_attention=True)]
    if timeout:
        own += ["import faulthandler", f"faulthandler.dump_traceback_later({timeout}, exit=True)"]
    return "\n".join([header, "", *lines[:at], *own, "", *lines[at:]])
