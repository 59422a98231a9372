"""A script is a checked pass only if an assertion really ran, and a skip only if it wants a GPU."""

import ast
import sys
from types import SimpleNamespace

import pytest
import torch

from torchrepro.worker.cases import script_checks, scripts

NO_GPU = SimpleNamespace(is_available=lambda: False, device_count=lambda: 0)


def execute(source, held):
    tree = script_checks.instrument(ast.parse(source))
    names = {script_checks.HELD: held, "torch": torch, "sys": sys, "cuda": NO_GPU}
    exec(compile(tree, "bug.py", "exec"), names)
    return tree


@pytest.mark.parametrize(
    ("source", "why"),
    [
        ("assert 1", None),
        ("torch.testing.assert_close(1, 1)", None),
        ("def test_it():\n  assert 1\ntest_it()", None),
        ("class A:\n  def f(self): assert 1\nA().f()", None),
        ("print(1)", "no assertion ran"),
        ("if cuda.is_available(): assert 0", "no assertion ran"),
        ("for _ in []: assert 0", "no assertion ran"),
        ("check = lambda: torch.testing.assert_close(1, 2)", "no assertion ran"),
        ("assert 1\ndef test_sum(): assert 0", "no assertion of test_sum ran"),
        ("assert 1\ntry: assert 0\nexcept AssertionError: pass", "line 2 did not hold"),
    ],
)
def test_why_a_pass_is_unchecked(source, why):
    held = {}
    found = script_checks.why_unchecked(execute(source, held), held)
    assert found is None if why is None else why in found


@pytest.mark.parametrize(
    ("source", "insists"),
    [
        ("assert cuda.is_available()", True),
        ("assert cuda.device_count() > 1, 'two cards'", True),
        ("if not cuda.is_available():\n  print('sorry')\n  sys.exit(3)", True),
        ("if not cuda.is_available(): raise OSError", True),
        ("sys.exit('this needs a GPU')", True),
        ("torch.ones(2, device='cuda' if cuda.is_available() else 'cpu') @ torch.ones(3)", False),
        ("assert 1 == 2  # It requires a GPU to be quick.", False),
        ("if not cuda.is_available(): torch.ones(2) @ torch.ones(3)", False),
        ("assert cuda.is_available() or 1 == 2", False),
    ],
)
def test_whether_a_script_insists_on_cuda(source, insists):
    with pytest.raises((AssertionError, OSError, RuntimeError, SystemExit)) as caught:
        execute(source, {})
    assert scripts.insists_on_cuda(caught.value, ast.parse(source), "bug.py") is insists
