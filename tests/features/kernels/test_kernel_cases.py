"""A faulty kernel's answer and its case, through the command line."""

import importlib.util
import json

import pytest

LIBRARY = """\
import torch
class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x)
        return x**3 * factor
    @staticmethod
    def backward(ctx, g):
        return g * {slope} * ctx.saved_tensors[0] ** 2, None
def cube(x):
    return Cube.apply(x, 1.0)
"""


def test_a_finding_names_its_package_and_its_case_imports_the_kernel_from_there(project):
    body = """\
    import torch, fused
    fused.cube(torch.randn(6, 5, requires_grad=True)).sum().backward()
    """
    project.write("fused/__init__.py", LIBRARY.format(slope=2))
    project.write("fused_ops-1.0.dist-info/RECORD", "fused/__init__.py,,\n")
    result = project.cli("check", "--", project.write("train.py", body))
    assert result.status == 1
    assert "Cube has a backward pass that is not its derivative    train.py:2" in result.out
    assert "fused-ops 1.0" in result.out and "passes alone" not in result.out
    case = project.path / "findings" / "case_cube_fault.py"
    assert "from fused import Cube\n" in case.read_text()
    assert project.cli("run", case, "--mode=cpu-onednn").status == 1
    project.write("fused/__init__.py", LIBRARY.format(slope=3.0))
    assert project.cli("run", case, "--mode=cpu-onednn").status == 0


@pytest.mark.long
@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="it needs Triton")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_case_of_a_scripts_own_launch_holds_its_source_and_fails_alone(project, device):
    body = f"""\
    import torch, triton
    import triton.language as tl
    SIZES = [64, 32]
    @triton.jit
    def negated(x):
        return -x
    CONFIGS = [triton.Config(dict(BLOCK=each)) for each in SIZES]
    @triton.autotune(CONFIGS, ["n"], do_bench=lambda *args, **kwargs: [1])
    @triton.jit
    def negate(x, y, n, KIND: tl.constexpr, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y + at, negated(tl.load(x + at, at < n)).to(KIND), at < n)
    x = torch.randn(100, device="{device}")
    y = torch.empty_like(x)
    negate[lambda meta: (100 // meta["BLOCK"],)](x, y, 100, KIND=tl.float32)
    print(y.sum().item())
    """
    variables = {"TRITON_INTERPRET": int(device == "cpu")}
    result = project.cli("check", "--json", "--", project.write("own.py", body), env=variables)
    (finding,) = json.loads(result.out)["findings"]
    assert (finding["line"], finding["relation"]) == ("own.py:15", "unwritten")
    assert finding["case_fails"] is True
