"""Rewriting a case's uses of `make` as plain torch, in terms of `device` and `wide`."""

from __future__ import annotations

import ast
import re
from typing import Any

PLACE = """\
def place(values, device, wide):
    copy = values.detach().to(device, wide if values.is_floating_point() else None, copy=True)
    return copy.requires_grad_(values.requires_grad)
"""
GRADS = """\
def grads(y, inputs, cotangent=None, create_graph=False):
    if isinstance(inputs, torch.nn.Module):
        inputs = {name: each for name, each in inputs.named_parameters() if each.requires_grad}
    if cotangent is None:
        cotangent = torch.randn(y.shape, generator=torch.Generator()).bfloat16().to(y)
    found = torch.autograd.grad(y, list(inputs.values()), cotangent, True, create_graph)
    return {f"grad_{name}": each for name, each in zip(inputs, found)}
"""
OWN_NAMES = {"device", "wide", "draws", "place", "grads", "run", "right"}
_WHOLE = re.compile(r"torch\.(u?int\d*|long|bool)\Z")
_REAL = re.compile(r"torch\.(b?float\d*|half|double)\Z")


class NotPlain(Exception):
    """The case does something that only the full script can."""


class Rewriter(ast.NodeTransformer):
    """`wide` is None for the cell, and torch.float64 for its reference."""

    def __init__(self, device: str, *, own_generator: bool, inline_grads: bool) -> None:
        self._device = device
        self._generator = ["generator=draws"] * own_generator
        self._inline_grads = inline_grads

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        for each in (*node.args.args, *node.args.kwonlyargs):
            each.annotation = None
        node.args.args = [
            ast.arg(name)
            for each in node.args.args
            for name in (["device", "wide"] if each.arg == "make" else [each.arg])
        ]
        if ast.get_docstring(node) is not None and len(node.body) > 1:
            del node.body[0]
        return self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        if node.value is None or (node.col_offset and not isinstance(node.target, ast.Name)):
            raise NotPlain
        return ast.Assign([node.target], self.visit(node.value), lineno=node.lineno)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id == "make":
            raise NotPlain
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        known = {"device": "device", "is_reference": "bool(wide)"}
        if _is_make(node.value) and node.attr in known:
            return _expression(known[node.attr])
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if not (isinstance(node.func, ast.Attribute) and _is_make(node.func.value)):
            pair = [ast.Name("device"), ast.Name("wide")]
            node.args = [new for each in node.args for new in (pair if _is_make(each) else [each])]
            return self.generic_visit(node)
        name = node.func.attr
        node.func = ast.Name(name)
        self.generic_visit(node)
        args = [ast.unparse(each) for each in node.args]
        keywords = {str(each.arg): ast.unparse(each.value) for each in node.keywords}
        try:
            if name == "grads":
                return _expression(self._grads(node, *args, **keywords))
            return _expression(getattr(self, f"_make_{name}")(*args, **keywords))
        except (AttributeError, TypeError, SyntaxError):  # A member or an argument not known here.
            raise NotPlain from None

    def _draw(
        self,
        how: str,
        shape: Any,
        dtype: str = "",
        requires_grad: str = "False",
        on_device: str = "False",
    ) -> str:
        if "complex" in dtype or "cfloat" in dtype:
            raise NotPlain
        if on_device != "False" and self._device == "cuda":
            where = ["device='cuda'", f"dtype={dtype or None}"]
            drawn = f"torch.{how}({', '.join([*shape, *where])})"
            return _placed(drawn, "torch.float32", "wide", requires_grad)
        drawn = f"torch.{how}({', '.join([*(shape or ['()']), *self._generator])})"
        return _placed(drawn, dtype or "torch.float32", "wide", requires_grad)

    def _make_randn(self, *shape: str, **rest: str) -> str:
        return self._draw("randn", shape, **rest)

    def _make_rand(self, *shape: str, **rest: str) -> str:
        return self._draw("rand", shape, **rest)

    def _make_randint(self, *bounds: str, dtype: str = "") -> str:
        drawn = f"torch.randint({', '.join([*bounds, *self._generator])})"
        return self._make_tensor(drawn, dtype) if dtype else f"{drawn}.to(device)"

    def _make_tensor(self, values: str, dtype: str = "None", requires_grad: str = "False") -> str:
        is_tensor = re.match(r"\(*(torch|F)\.", values) and not values.startswith("torch.Size")
        if _WHOLE.match(dtype) or _REAL.match(dtype):
            given = (
                f"({values}).to({dtype})"
                if is_tensor
                else f"torch.as_tensor({values}, dtype={dtype})"
            )
            fresh = given if is_tensor else f"{given}.clone()"
            return _placed(fresh, "torch.float32", "wide" * bool(_REAL.match(dtype)), requires_grad)
        given = (
            values if is_tensor and dtype == "None" else f"torch.as_tensor({values}, dtype={dtype})"
        )
        return (
            f"place({given.replace(', dtype=None)', ')')}, device, wide){_wanting(requires_grad)}"
        )

    def _make_module(self, module: str, dtype: str = "torch.float32") -> str:
        return _placed(f"({module})", dtype, "wide", "False")

    def _make_dtype(self, dtype: str = "torch.float32") -> str:
        return dtype if _WHOLE.match(dtype) else f"wide or ({dtype})"

    def _make_autocast(self, dtype: str = "torch.bfloat16") -> str:
        if _REAL.match(dtype):
            return f"torch.autocast(device.type, {dtype}, enabled=not wide)"
        return f"torch.autocast(device.type, {dtype}, enabled=bool({dtype}) and not wide)"

    def _make_cotangent(self, y: str) -> str:
        return f"torch.randn(({y}).shape, generator=torch.Generator()).bfloat16().to({y})"

    def _make_note(self, text: str) -> str:
        return f"print({text})"

    def _make_skip(self, reason: str) -> str:
        return f"sys.exit(print({reason}) or 125)"

    def _grads(self, node: ast.Call, y: str, inputs: str, *args: str, **keywords: str) -> str:
        named = node.args[1] if len(node.args) > 1 else None
        keys = named.keys if isinstance(named, ast.Dict) else [None]
        is_simple = self._inline_grads and not keywords and len(args) < 2 and y.isidentifier()
        if not (is_simple and all(isinstance(each, ast.Constant) for each in keys)):
            return ast.unparse(node)
        assert isinstance(named, ast.Dict)
        names = [f"grad_{ast.literal_eval(each)}" for each in keys if each]
        tensors = ", ".join(map(ast.unparse, named.values))
        cotangent = args[0] if args and args[0] != "None" else self._make_cotangent(y)
        return f"dict(zip({names}, torch.autograd.grad({y}, [{tensors}], {cotangent})))"


def _is_make(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and node.id == "make"


def _expression(code: str) -> ast.expr:
    return ast.parse(code, mode="eval").body


def _placed(code: str, dtype: str, wide: str, requires_grad: str) -> str:
    rounded = code if dtype == "torch.float32" else f"{code}.to({dtype})"
    return f"{rounded}.to(device, {wide}){_wanting(requires_grad)}"


def _wanting(requires_grad: str) -> str:
    fixed = {"False": "", "None": "", "True": ".requires_grad_()"}
    return fixed.get(requires_grad, f".requires_grad_({requires_grad})")
