"""A plain script's own checks: which of its assertions really ran, and its guards for CUDA."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping

HELD = "__torchrepro_held__"
"""The script's global that maps each assertion's line to whether it held when last reached."""
_HAS_CUDA = re.compile(r"(torch\.)?cuda\.(is_available\(\)|device_count\(\)( >=? \d+)?)")
_WANTS_CUDA = re.compile(
    r"No CUDA GPUs are available|not compiled with CUDA|Found no NVIDIA driver"
    r"|no CUDA-capable device|CUDA driver version is insufficient|NVIDIA driver on your system"
    r"|cuda\.is_available\(\) is False|with 'CUDA' backend|from the 'CUDA' backend"
    r"|(CUDA|GPU) (is )?(not available|required)|(requires|needs) (an? )?(CUDA|GPU)",
    re.IGNORECASE,
)


def instrument(tree: ast.Module) -> ast.Module:
    """Have each assertion record itself in `HELD`.

    Plain stores do it: a call would break a compiled graph, and tracing would slow the script.
    """
    _Instrument().visit(tree)
    return tree


def why_unchecked(tree: ast.Module, held: Mapping[int, bool]) -> str | None:
    """Why a script that ended well has not shown its values to be right."""
    if failed := [line for line, did_hold in held.items() if not did_hold]:
        return f"the assertion on line {failed[0]} did not hold, but the script went on"
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name.startswith("test"):
            lines = {
                each.lineno
                for each in ast.walk(node)
                if isinstance(each, ast.stmt) and _is_assertion(each)
            }
            if lines and lines.isdisjoint(held):
                return f"no assertion of {node.name} ran; a script must call its own tests"
    return None if held else "no assertion ran"


def wants_cuda(message: str) -> bool:
    """Whether an error says that a GPU is needed."""
    return _WANTS_CUDA.search(message) is not None


def behind_exit(error: BaseException) -> BaseException:
    """For a script that exits while it handles an error, that error."""
    while isinstance(error, SystemExit) and (cause := error.__cause__ or error.__context__):
        error = cause
    return error


def is_cuda_guard(tree: ast.Module, line: int, *, exited: bool) -> bool:
    """Whether the script stopped on this line of its own accord, for want of a GPU."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Assert) and _holds_line(node, line) and _needs_cuda(node.test):
            return True
        if isinstance(node, ast.If) and _lacks_cuda(node.test):
            stops = [each for each in node.body if exited or isinstance(each, ast.Raise)]
            if any(_holds_line(each, line) for each in stops):
                return True
    return False


class _Instrument(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> ast.AST | list[ast.stmt]:
        if isinstance(node, ast.stmt) and _is_assertion(node):
            return [_record(node, False), node, _record(node, True)]
        return self.generic_visit(node)


def _record(assertion: ast.stmt, did_hold: bool) -> ast.stmt:
    (store,) = ast.parse(f"{HELD}[{assertion.lineno}] = {did_hold}").body
    for node in ast.walk(store):
        ast.copy_location(node, assertion)
    return store


def _is_assertion(statement: ast.stmt) -> bool:
    """An `assert`, or a call of something like `assert_close`. A guard checks no value."""
    if isinstance(statement, ast.Assert):
        return not _HAS_CUDA.fullmatch(ast.unparse(statement.test))
    call = statement.value if isinstance(statement, ast.Expr) else None
    return isinstance(call, ast.Call) and ast.unparse(call.func).rpartition(".")[2].startswith(
        "assert"
    )


def _needs_cuda(test: ast.expr) -> bool:
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        return _needs_cuda(test.values[0])
    return _HAS_CUDA.fullmatch(ast.unparse(test)) is not None


def _lacks_cuda(test: ast.expr) -> bool:
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.Or):
        return _lacks_cuda(test.values[0])
    return (
        isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not) and _needs_cuda(test.operand)
    )


def _holds_line(statement: ast.stmt, line: int) -> bool:
    return statement.lineno <= line <= (statement.end_lineno or statement.lineno)
