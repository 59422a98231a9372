"""Describing a custom kernel's call, with the Python text that makes it in another process."""

from __future__ import annotations

import ast
import enum
import inspect
import linecache
import os
import re
import sys
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from torchrepro.shared.calls.description import Call, CustomKernel, Values
from torchrepro.worker.backend import distributions
from torchrepro.worker.judge.kernels import triton_launches
from torchrepro.worker.judge.kernels.kernel_call import KernelCall
from torchrepro.worker.ops import descriptions, functions
from torchrepro.worker.ops.arguments import NotRecordable
from torchrepro.worker.ops.kernels import identities, judging
from torchrepro.worker.ops.kernels.identities import KernelKind

_STRUCTURE = re.compile(r"seq_?lens|offsets|indptr|chunk_indices")
"""Such arguments say where sequences end. Made-up ones would send a kernel astray."""
_CALL = "call_"
_CONSTANT = re.compile(r"\[?(tl|triton|math|torch\.library)\.")
_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)


def describe(kernel: KernelCall, own: Any, intact: tuple[str, ...], plain: Any) -> Call:
    """Raises `NotRecordable` if no text can name the kernel or one of its arguments."""
    call = kernel.call
    given = {**dict(zip(judging.parameters(own, len(call.args)), call.args)), **call.kwargs}
    name, source, passed, reference = _source(own, given, len(call.args), plain)
    signature = functions.defined_by(f"def {name}({', '.join(passed)}): pass")
    found = descriptions.describe(
        signature, [*passed.values()], {}, with_values=True, source=source
    )
    for key, layout in found.tensors.items():
        values = None if key in kernel.fresh else layout.values
        if _STRUCTURE.search(key) and not layout.is_float:
            values = Values(items=(*call.tensors[key].flatten().tolist(),))
        elif values and not layout.is_float:  # Below 0 lie only marks, as of ignored rows.
            values = replace(values, low=max(values.low, 0))
        learns = key in call.differentiated
        found = found.with_tensor(key, replace(layout, requires_grad=learns, values=values))
    fresh = tuple(kernel.fresh) if kernel.is_launch else None
    return replace(
        found,
        flags=replace(found.flags, grad=True, autocast=call.autocast),
        gradients={str(at): descriptions.layout(each) for at, each in call.upstream.items()},
        order=int(bool(call.differentiated)),
        kernel=CustomKernel(fresh, intact, reference, _is_interpreted()),
    )


def _source(
    own: Any, given: dict[str, Any], positional: int, plain: Any
) -> tuple[str, str, dict[str, Any], str | None]:
    """A function that makes the call: its name, text and arguments, and its reference's name."""
    imports = _Imports()
    callee, reference = imports.name_of(own), plain and imports.name_of(plain)
    if callee.startswith(_CALL):  # It is such a function already, from an earlier finding's case.
        return callee, imports.text.rstrip() + "\n", given, reference
    if identities.kind_of(own) is KernelKind.LAUNCH:
        callee += f"[{triton_launches.grid_code(own, given.pop('grid'), given)}]"
        del given["warmup"]
    passed = {k: v for k, v in given.items() if _is_passed(v)}
    words = [
        f"{key}=" * (at >= positional) + (key if key in passed else imports.literal(value))
        for at, (key, value) in enumerate(given.items())
    ]
    name = re.sub(r"(?<=[a-z0-9])(?=[A-Z][a-z])", "_", identities.name_of(own)).lower()
    name = name.strip("_").removesuffix("_function")
    callees = {**({f"plain_{name}": reference} if plain else {}), _CALL + name: callee}
    parameters, arguments = ", ".join(passed), ", ".join(words)
    texts = [f"def {k}({parameters}):\n    return {v}({arguments})\n" for k, v in callees.items()]
    return _CALL + name, imports.text + "\n\n".join(texts), passed, plain and f"plain_{name}"


def _is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _is_passed(value: Any) -> bool:
    """Numbers stay arguments, since the oracles look among them for sizes and epsilons."""
    if isinstance(value, (list, tuple)):
        return any(map(_is_passed, value))
    return isinstance(value, torch.Tensor) or type(value) in (int, float)


class _Imports:
    """What a module has is imported. What only a script has is copied, as a script would run."""

    def __init__(self) -> None:
        self._lines: dict[str, None] = {}
        self._copied: dict[tuple[str, int], str] = {}

    @property
    def text(self) -> str:
        lines = (each for each in self._lines if each != "import torch")  # Every case has it.
        parts = ["\n".join(lines), *(self._copied[each] for each in sorted(self._copied))]
        return "".join(f"{each}\n\n\n" for each in parts if each)

    def literal(self, value: Any) -> str:
        if isinstance(value, (enum.Enum, torch.dtype)) or triton_launches.is_kernel(value):
            is_member = isinstance(value, enum.Enum)
            if isinstance(value, torch.dtype):
                return str(value)
            return f"{self.name_of(type(value))}.{value.name}" if is_member else self.name_of(value)
        if type(value).__module__.startswith("triton."):
            self._lines["import triton.language as tl"] = None
            is_constant = type(value).__name__ == "constexpr"
            return self.literal(value.value) if is_constant else f"tl.{value.codegen_name()}"
        if isinstance(value, torch.device):
            return repr(value.type)
        code = repr(tuple(value) if isinstance(value, torch.Size) else value)
        try:
            ast.literal_eval(code)
        except (ValueError, SyntaxError):
            raise NotRecordable(f"an argument of type {type(value).__name__}") from None
        return code

    def name_of(self, own: Any) -> str:
        kind = identities.kind_of(own)
        if kind is KernelKind.OPERATOR:
            namespace, name = own._qualified_op_name.split("::")
            for function in identities.functions_of(own)[:1]:
                self._bring(function, lambda module: f"import {module}")
            if not identities.functions_of(own) and namespace in sys.modules:
                self._lines[f"import {namespace}"] = None
            return f"torch.ops.{namespace}.{name}"
        code = triton_launches.source_function(own) if kind is KernelKind.LAUNCH else own
        if (path := functions.path_of(own) if inspect.isroutine(own) else None) is not None:
            return path
        name = getattr(code, "__name__", "<lambda>")
        if not name.isidentifier():
            raise NotRecordable("a function with no name")
        self._bring(code, lambda module: f"from {module} import {name}")
        return f"{name}.apply" if kind is KernelKind.FUNCTION else name

    def _bring(self, code: Any, statement: Callable[[str], str]) -> None:
        module = sys.modules.get(code.__module__)
        file = getattr(module, "__file__", None) or ""
        is_script = code.__module__ == "__main__" or getattr(module, "__spec__", None) is None
        is_script |= "<locals>" in code.__qualname__
        # A case can import only what is installed, or lies in the working folder.
        is_found = file.startswith(os.path.join(os.getcwd(), code.__module__.partition(".")[0]))
        is_found = is_found or bool(distributions.of(file)) or _is_on_the_path(file)
        if is_found and not is_script:
            self._lines[statement(code.__module__)] = None
            return
        members = identities.functions_of(code) if isinstance(code, type) else [code]
        first = next((each.__code__ for each in members), None)
        if first is None or not (lines := linecache.getlines(first.co_filename)):
            raise NotRecordable("a function whose source is gone")
        for node in _needed(ast.parse("".join(lines)), code.__name__, first.co_firstlineno):
            start = min(e.lineno for e in [node, *getattr(node, "decorator_list", ())])
            text = textwrap.dedent("".join(lines[start - 1 : node.end_lineno])).rstrip()
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                self._lines[ast.unparse(node)] = None
            else:
                is_alone = len(ast.parse(text).body) == 1
                self._copied[first.co_filename, start] = text if is_alone else ast.unparse(node)


def _is_on_the_path(file: str) -> bool:
    """Unlike a script's own folder, these are there for a case too."""
    folders = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return any(file.startswith(os.path.abspath(each) + os.sep) for each in folders)


def _needed(tree: ast.Module, name: str, line: int) -> Iterator[ast.stmt]:
    """The definition that holds `line`, and the statements that give its names their meaning."""
    found = (e for e in ast.walk(tree) if isinstance(e, _DEFINITIONS) and e.name == name)
    own = next((e for e in found if (e.end_lineno or 0) >= line), None)
    if own is None:
        raise NotRecordable("a function whose source is gone")
    taken: list[ast.stmt] = [own]
    for node in taken:
        computes = any(isinstance(each, ast.Call) for each in ast.walk(node))
        if (
            isinstance(node, ast.Assign)
            and computes
            and not _CONSTANT.match(ast.unparse(node.value))
        ):
            raise NotRecordable("a value that its script computes")
        names = [each for each in ast.walk(node) if isinstance(each, ast.Name)]
        local = {each.id for each in names if isinstance(each.ctx, ast.Store)}
        local |= {each.arg for each in ast.walk(node) if isinstance(each, ast.arg)}
        for each in tree.body:
            is_needed = bool(_bound_by(each) & ({e.id for e in names} - local))
            is_needed = is_needed or _registers(each, _bound_by(node))
            taken += [each] if is_needed and each not in taken else []
    yield from taken


def _bound_by(node: ast.stmt) -> set[str]:
    if isinstance(node, _DEFINITIONS):
        return {node.name}
    if isinstance(node, (ast.Import, ast.ImportFrom)):
        return {(each.asname or each.name).partition(".")[0] for each in node.names}
    targets = node.targets if isinstance(node, ast.Assign) else [getattr(node, "target", None)]
    is_assignment = isinstance(node, (ast.Assign, ast.AnnAssign))
    names = (e for each in targets if is_assignment and each for e in ast.walk(each))
    return {each.id for each in names if isinstance(each, ast.Name)}


def _registers(node: ast.stmt, names: set[str]) -> bool:
    """Whether it adds to a custom operator, as its backward formula is added."""
    heads = node.decorator_list if isinstance(node, _DEFINITIONS) else [node]
    pattern = re.compile(r"(\w+)\.(register_\w+|define|impl)\b")
    found = (pattern.match(ast.unparse(e)) for e in heads if isinstance(e, (ast.expr, ast.Expr)))
    return any(each and each[1] in names for each in found)
