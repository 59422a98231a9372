"""Rewriting a case's uses of `make` as plain torch, in terms of `device` and `wide`.

An input's dtype and `requires_grad` are never worked out here: the real `Make` is run, and the
worker reports what it gave. Any other use of `make` is written only where it is one call of torch.
"""

import ast
import copy
import json
from collections.abc import Mapping
from pathlib import Path

from torchrepro.shared.calls.description import CaseInput, Layout
from torchrepro.shared.codec import decode
from torchrepro.shared.operators.formats import COMPLEX

OWN_NAMES = {"device", "wide", "draws", "run", "right", "_y"}
_INPUTS = ("randn", "rand", "randint", "tensor", "module")
_ATTRIBUTES = {"device": "device", "is_reference": "bool(wide)"}
_CALLS = {
    "autocast": "torch.autocast(device.type, {0}, enabled=not wide)",
    "cotangent": "torch.randn({0}.shape, generator=torch.Generator()).bfloat16().to({0})",
    "skip": "sys.exit(print({0}) or 125)",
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

    def __init__(self, report: str, *, own_generator: bool, compiles: bool = False) -> None:
        self._compiles = compiles
        self._inputs = [decode(CaseInput, json.loads(line)) for line in report.splitlines()]
        self._generator = ["generator=draws"] if own_generator else []
        self._dicts: set[str] = set()

    def visit_arguments(self, node: ast.arguments) -> ast.AST:
        pair = [ast.arg("device"), ast.arg("wide")]
        node.args = [new for each in node.args for new in (pair if each.arg == "make" else [each])]
        return self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        if isinstance(node.value, (ast.Dict, ast.DictComp)):
            self._dicts |= {ast.unparse(each) for each in node.targets}
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id == "make":
            raise NeedsFullForm
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        code = _ATTRIBUTES.get(_member(node))
        if _member(node) == "compile" and self._compiles:  # It is used as a decorator.
            code = "torch.compile(disable=bool(wide))"
        return _parsed(code) if code else self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        member = _member(node.func)
        if member == "grads":
            return _parsed(self._gradients(node))
        if member == "compile" and node.args:
            return self._compiled(node)
        if member not in (*_INPUTS, *_CALLS):
            pair = [ast.Name("device"), ast.Name("wide")]
            node.args = [new for each in node.args for new in (pair if _is_make(each) else [each])]
            return self.generic_visit(node)
        args = [ast.unparse(self.visit(each)) for each in node.args]
        if not args or (member == "autocast" and not args[0].startswith("torch.")):
            raise NeedsFullForm
        if member in _CALLS:
            return _parsed(_CALLS[member].format(f"({args[0]})"))
        return _parsed(self._input(member, args, node))

    def _compiled(self, node: ast.Call) -> ast.AST:
        function = self.visit(node.args[0])
        given = [ast.unparse(each) for each in (function, *map(self.visit, node.keywords))]
        compiled = _parsed(f"torch.compile({', '.join(given)}, disable=bool(wide))")
        return compiled if self._compiles else function

    def _gradients(self, node: ast.Call) -> str:
        """Only a dict names its gradients as it is written; `Make` names all others."""
        given = [ast.unparse(self.visit(each)) for each in node.args]
        options = {each.arg: ast.unparse(self.visit(each.value)) for each in node.keywords}
        if len(given) not in (2, 3) or None in options:
            raise NeedsFullForm
        y, inputs, *rest = given
        names, tensors = f"map('grad_{{}}'.format, {inputs})", f"[*{inputs}.values()]"
        written = node.args[1]
        if not isinstance(written, ast.Dict):
            if inputs not in self._dicts:
                raise NeedsFullForm
        elif all(isinstance(key, ast.Constant) for key in written.keys):
            names = repr([f"grad_{ast.literal_eval(key)}" for key in written.keys if key])
            tensors = ast.unparse(ast.List(written.values))
        cotangent = rest[0] if rest else options.pop("cotangent", None)
        if cotangent is None:
            y, name = (y, y) if y.isidentifier() else (f"(_y := {y})", "_y")
            cotangent = _CALLS["cotangent"].format(name)
        arguments = [y, tensors, cotangent, "retain_graph=True"]
        arguments += [f"{name}={value}" for name, value in options.items()]
        return f"dict(zip({names}, torch.autograd.grad({', '.join(arguments)})))"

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
        if len(kinds) != 1 or layouts[0].dtype in COMPLEX:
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
