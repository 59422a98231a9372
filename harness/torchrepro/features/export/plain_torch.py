"""Rewriting a case's uses of `make` as plain torch, in terms of `device` and `wide`.

An input's dtype and `requires_grad` are never worked out here: the real `Make` is run, and the
worker reports what it gave.
"""

from __future__ import annotations

import ast
import copy
import json
from collections.abc import Callable, Mapping
from pathlib import Path

from torchrepro.calls import CaseInput, Layout
from torchrepro.codec import decode

OWN_NAMES = {"device", "wide", "draws", "grads", "cotangent", "run", "right"}
HELPERS = {
    "grads": """\
def grads(y, inputs, upstream=None, create_graph=False):
    if isinstance(inputs, torch.nn.Module):
        inputs = {name: each for name, each in inputs.named_parameters() if each.requires_grad}
    upstream = cotangent(y) if upstream is None else upstream
    found = torch.autograd.grad(y, list(inputs.values()), upstream, True, create_graph)
    return {f"grad_{name}": each for name, each in zip(inputs, found)}
""",
    "cotangent": """\
def cotangent(y):
    return torch.randn(y.shape, generator=torch.Generator()).bfloat16().to(y)
""",
}
_INPUTS = ("randn", "rand", "randint", "tensor", "module")
_OTHER_USES = {
    "device": "device",
    "is_reference": "bool(wide)",
    "note": "print",
    "grads": "grads",
    "cotangent": "cotangent",
}
_CALLS: dict[str, Callable[..., str]] = {
    "dtype": lambda dtype: f"wide or {dtype}",
    "autocast": lambda dtype: f"torch.autocast(device.type, {dtype}, bool({dtype}) and not wide)",
    "skip": lambda reason: f"sys.exit(print({reason}) or 125)",
}


class NeedsFullForm(Exception):
    """The case does something that only the full script can."""


def reporting_script(module: ast.Module, devices: Mapping[str, str], report: Path) -> str:
    """Runs each function in `devices` with the real `Make`, and reports its inputs."""

    class Reporter(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> ast.AST:
            self.generic_visit(node)
            if _member(node.func) not in _INPUTS:
                return node
            return _parsed(f"_report({str(report)!r}, {_place(node)!r}, {ast.unparse(node)})")

    lines = [
        "import torch",
        "from torchrepro import Make",
        "from torchrepro.worker.ops.case_inputs import report as _report",
        ast.unparse(Reporter().visit(copy.deepcopy(module))),
        *(f"{name}(Make(device={device!r}))" for name, device in devices.items()),
    ]
    return "\n".join(lines)


class Rewriter(ast.NodeTransformer):
    """`wide` is None for the cell, and torch.float64 for its reference."""

    def __init__(self, report: str, *, own_generator: bool) -> None:
        self._inputs = [decode(CaseInput, json.loads(line)) for line in report.splitlines()]
        self._generator = ["generator=draws"] if own_generator else []

    def visit_arguments(self, node: ast.arguments) -> ast.AST:
        pair = [ast.arg("device"), ast.arg("wide")]
        node.args = [new for each in node.args for new in (pair if each.arg == "make" else [each])]
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id == "make":
            raise NeedsFullForm
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        code = _OTHER_USES.get(_member(node))
        return _parsed(code) if code else self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        member = _member(node.func)
        if member == "grads" and any(isinstance(each, ast.List) for each in node.args[1:2]):
            raise NeedsFullForm
        for each in node.keywords:
            each.arg = "upstream" if (member, each.arg) == ("grads", "cotangent") else each.arg
        if member not in (*_INPUTS, *_CALLS):
            pair = [ast.Name("device"), ast.Name("wide")]
            node.args = [new for each in node.args for new in (pair if _is_make(each) else [each])]
            return self.generic_visit(node)
        args = [ast.unparse(self.visit(each)) for each in node.args]
        if not args or (member in _CALLS and len(args) > 1):
            raise NeedsFullForm
        if member in _CALLS:
            return _parsed(_CALLS[member](f"({args[0]})"))
        return _parsed(self._input(member, args, node))

    def _input(self, member: str, args: list[str], node: ast.Call) -> str:
        layout = self._layout(node)
        dtype = f"torch.{layout.dtype}"
        rounding = "" if layout.dtype == "float32" else f".to({dtype})"
        where = "device, wide" if layout.is_float else "device"
        placing = f".to({where}, copy=True)" if member == "tensor" else f".to({where})"
        if member == "module":
            return f"({args[0]}){rounding}{placing}"
        if member == "tensor":
            values = f"torch.as_tensor({args[0]}, dtype={dtype})"
        elif layout.device == "cuda" and any(each.arg == "on_device" for each in node.keywords):
            values = f"torch.{member}({', '.join(args)}, device='cuda', dtype={dtype})"
        else:
            values = f"torch.{member}({', '.join([*args, *self._generator])})"
            values += f".to({dtype})" if member == "randint" else rounding
        return values + placing + (".requires_grad_()" if layout.requires_grad else "")

    def _layout(self, node: ast.Call) -> Layout:
        """A call that was never reached, or that gave tensors of several kinds, has no one form."""
        layouts = [each.layout for each in self._inputs if each.place == _place(node)]
        kinds = {(each.dtype, each.requires_grad) for each in layouts}
        if len(kinds) != 1 or "complex" in layouts[0].dtype:
            raise NeedsFullForm
        return layouts[0]


def _is_make(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and node.id == "make"


def _member(node: ast.AST) -> str:
    return node.attr if isinstance(node, ast.Attribute) and _is_make(node.value) else ""


def _place(node: ast.Call) -> str:
    return f"{node.lineno}:{node.col_offset}"


def _parsed(code: str) -> ast.expr:
    return ast.parse(code, mode="eval").body
