"""What is known of one operator stands in the table, so other code never tests for its name."""

import ast
import re

import pytest
import torch

from support import ROOT
from torchrepro.shared.operators.table import TABLE

PACKAGE = ROOT / "harness/torchrepro"
OWNERS = ("shared/operators/", "worker/judge/oracles/formulas/", "worker/fuzz/generators/")
"""The table, and the formulas for single operators' right values and for their valid inputs."""
OPERATORS = {
    name.partition("::")[2].partition(".")[0].strip("_")
    for name in (*TABLE, *torch._C._dispatch_get_all_op_names())
    if name.startswith(("aten::", "torch::")) and not name.endswith("__")
}
A_NAME = re.compile(r"((\b|_)(name|operator|overload|function|kernel)s?|^func)(__|\b)(?!\.par)")
TEXT_TESTS = {"startswith", "endswith", "search", "match", "fullmatch", "get"}


def lines_with_names(source):
    """The lines that hold a name against those of operators, or against a part of one."""
    tree = ast.parse(source)
    constants = {
        target.id: node.value
        for node in tree.body
        if isinstance(node, ast.Assign)
        for target in node.targets
        if isinstance(target, ast.Name)
    }

    def words(node):
        if isinstance(node, ast.Name) and node.id in constants:
            return words(constants[node.id])
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            return [re.split(r"\.|::", e)[-1].strip("_^$") for e in re.split(r"[ |]", node.value)]
        if isinstance(node, ast.Call):
            return [word for each in node.args for word in words(each)]
        parts = getattr(node, "elts", None) or getattr(node, "keys", ())
        return [word for each in parts for word in words(each)]

    def are_operators(node):
        found = words(node)
        is_overload = re.match(r"(torch\.ops\.)?aten\.\w", ast.unparse(node))
        return is_overload or 2 * sum(each in OPERATORS for each in found) > len(found)

    def sides(node):
        if isinstance(node, ast.Compare):
            return [node.left, *node.comparators]
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) in TEXT_TESTS:
            return [node.func.value, *node.args]
        return []

    return sorted(
        {
            node.lineno
            for node in ast.walk(tree)
            if any(map(are_operators, sides(node)))
            and any(A_NAME.search(ast.unparse(e)) for e in sides(node) if not words(e))
        }
    )


def test_no_operators_name_is_tested_outside_the_table_and_its_formulas():
    paths = (each.relative_to(PACKAGE).as_posix() for each in sorted(PACKAGE.rglob("*.py")))
    found = [
        f"{path}:{line}"
        for path in paths
        if not path.startswith(OWNERS)
        for line in lines_with_names((PACKAGE / path).read_text())
    ]
    assert found == []


@pytest.mark.parametrize(
    ("source", "lines"),
    [
        ("call.name == 'histc'", [1]),
        ("'norm' in name", [1]),
        ("operator.startswith('aten::convolution')", [1]),
        ("func is torch.ops.aten.mm.default", [1]),
        ("_PRODUCTS = frozenset({'mm', 'addmm_'})\ncall.name in _PRODUCTS", [2]),
        ("_SKIPPED = re.compile('cholesky|linalg_svd')\n_SKIPPED.search(function.__name__)", [2]),
        ("name in ('stride', 'dilation', 'groups')", []),
        ("reduction == 'mean'", []),
    ],
)
def test_each_way_to_test_a_name_is_seen(source, lines):
    assert lines_with_names(source) == lines
