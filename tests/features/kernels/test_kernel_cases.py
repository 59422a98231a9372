"""A faulty kernel's answer and its case, through the command line."""

import importlib.util
import json

import pytest

from torchrepro.features.check import findings
from torchrepro.model.programs.checks import Finding
from torchrepro.services.interpreter import Interpreter
from torchrepro.shared.calls.description import Call, CustomKernel, Layout
from torchrepro.shared.calls.judgements import Investigation, Judgement
from torchrepro.shared.calls.kernels import Provenance, Relation
from torchrepro.shared.logs.check_log import KernelShown
from torchrepro.shared.logs.watch_log import CallSite
from torchrepro.shared.messages.outcomes import Outcome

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


@pytest.mark.long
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
    assert finding["fails_interpreted"] is (True if device == "cuda" else None)


@pytest.mark.long
@pytest.mark.parametrize("is_faulty", [True, False])
def test_fuzz_finds_faults_at_other_sizes_and_layouts_of_a_cases_kernel(project, is_faulty):
    body = f"""\
    import torch
    from torchrepro import case, kernel_fault
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return (x.as_strided(x.shape, (x.shape[1], 1)) if {is_faulty} else x) ** 3
        @staticmethod
        def backward(ctx, g):
            (x,) = ctx.saved_tensors
            return g * x**2 * (2 if {is_faulty} and x.shape[1] % 8 else 3)
    @case(reference=None)
    def cube(make):
        x = make.randn(6, 16, requires_grad=True)
        def step():
            assert not kernel_fault(Cube, x)
        return step
    """
    case = project.write("case_cube.py", body)
    assert project.cli("run", case, "--mode=cpu-onednn").status == 0
    words = ("--like", case, "--calls=60", "--seed=1", "-n1", "--mode=cpu-onednn", "--json")
    result = project.cli("fuzz", *words)
    found = json.loads(result.out)
    assert (result.status, found["calls"] >= 60) == (int(is_faulty), True)
    cases = " ".join((project.path / each["case"]).read_text() for each in found["findings"])
    assert ("not its derivative" in cases, "other strides" in cases) == (is_faulty, is_faulty)


@pytest.mark.long
@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="it needs Triton")
@pytest.mark.parametrize("count", [3, 4])
def test_the_interpreter_tells_a_mistake_in_the_source_from_one_of_the_compiler(count):
    """A GPU's finding is written by hand here. The second's source is right."""
    source = f"""\
import triton
import triton.language as tl


@triton.jit
def fill(y):
    tl.store(y + tl.arange(0, 4), 1.0, tl.arange(0, 4) < {count})


def call_fill(y):
    return fill[(1,)](y)
"""
    tensors, arguments = {"y": Layout((4,), (1,), device="cuda")}, {"y": {"tensor": "y"}}
    call = Call("call_fill", "cuda", tensors, arguments, source=source, kernel=CustomKernel(("y",)))
    judgement = Judgement(Outcome.WRONG, relation=Relation.UNWRITTEN)
    finding = Finding(
        "fill",
        CallSite("train.py", 1),
        judgement,
        investigation=Investigation(call, judgement),
        case_fails=True,
        kernel=KernelShown(0, Provenance()),
    )
    assert findings.interpreted(finding, Interpreter()).fails_interpreted is (count == 3)
