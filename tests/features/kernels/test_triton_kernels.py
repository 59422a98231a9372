"""Each oracle, failing and passing, on real Triton kernels: in the interpreter, or on a GPU."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("triton_programs.py")
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="it needs Triton")

FAULTY = {
    "dense derivative": ("Cube", "derivative"),
    "dense left out": ("Cube", "left_out"),
    "dense unwritten": ("Cube", "unwritten"),
    "dense accumulates": ("Cube", "unwritten"),
    "in_a_larger_buffer reads outside": ("Cube", "reads_outside"),
    "in_a_larger_buffer writes outside": ("Cube", "writes_outside"),
    "transposed input strides": ("Cube", "layout"),
    "transposed upstream strides": ("Cube", "layout"),
    "summed ignores upstream": ("Cube", "linear"),
    "after_tanh overwrites input": ("Cube", "overwrites"),
    "beside_a_residual overwrites upstream": ("Cube", "overwrites"),
    "bare unwritten": ("cube_kernel", "unwritten"),
    "filled_in_parts one part": ("cube_kernel", "unwritten"),
    "beside_autograd cut": ("cube_kernel", "cut"),
    "layer_norm padding": ("norm_kernel", "formula"),
    "with_a_reference unbiased": ("fused", "reference"),
    "rows first row": ("shift_kernel", "rows"),
    "tuned one block": ("total_kernel", "configuration"),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def answers(request):
    """Triton reads the variable as it is imported, so the programs have a process of their own."""
    variables = {
        **os.environ,
        "TRITON_INTERPRET": str(int(request.param == "cpu")),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, PROGRAMS, request.param]
    ran = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return json.loads(ran.stdout)


def test_each_planted_fault_is_named_and_nothing_else_is(answers):

    named = {
        name: {(each["operator"], each["relation"]) for each in answer["findings"]}
        for name, answer in answers.items()
    }
    assert {k: v for k, v in named.items() if v} == {k: {v} for k, v in FAULTY.items()}
    statuses = {name: answer["status"] for name, answer in answers.items() if name not in FAULTY}
    assert {k: v for k, v in statuses.items() if v} == dict.fromkeys(
        ["counting sound", "many_steps takes an object"], 125
    )
    (gap,) = (each for each in answers["counting sound"]["coverage"]["unchecked"] if each["gap"])
    assert (gap["operator"], gap["why"]) == ("Counted", "side_effect")

    def finding(name):
        return answers[name]["findings"][0]

    lines = PROGRAMS.read_text().splitlines()
    for name in FAULTY:
        line = lines[int(finding(name)["line"].rpartition(":")[2]) - 1]
        assert finding(name)["operator"] in line or "kernel[" in line
    assert finding("after_tanh overwrites input")["harms"].startswith("tanh_backward at ")
    assert finding("bare unwritten")["harms"].startswith("clone at ")
    assert finding("beside_autograd cut")["harms"].startswith("mul at ")
    assert finding("transposed upstream strides")["backward"]
    assert not finding("transposed input strides")["backward"]

    def shown(name):
        return {e["operator"]: (e["basis"], e["held_to"]) for e in answers[name]["kernels"]}

    assert shown("dense sound") == {"Cube": ("consistency", None)}
    assert answers["dense sound"]["kernels"][0]["launches"] == ["cube_kernel"]
    assert shown("many_steps sound").keys() == {"Exp"}
    assert shown("many_steps takes an object").keys() == {"exp_kernel"}
    assert shown("layer_norm sound") == {"norm_kernel": ("formula", "layer norm")}
    assert shown("layer_norm unbiased") == {"norm_kernel": ("consistency", None)}
    assert shown("with_a_reference sound")["fused"][0] == "reference"


@pytest.mark.gpu
@pytest.mark.long
def test_a_launch_in_a_compiled_region_and_an_offset_past_31_bits(project):
    body = """\
    import torch, triton
    import triton.language as tl
    @triton.jit
    def cube(x, y, width, SKIP: tl.constexpr, WRAPS: tl.constexpr):
        at = tl.program_id(0).to(tl.int64) * width + tl.arange(0, 2048)
        value = tl.load(x + (at % 2147483648 if WRAPS else at))
        tl.store(y + at, value * value * value, tl.arange(0, 2048) < width - SKIP)
    def launch(x, skip=0, wraps=False):
        y = torch.empty_like(x)
        cube[(x.shape[0],)](x, y, 2048, skip, wraps)
        return y
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, wraps):
            return launch(x, 0, wraps)
    x = torch.randn(5, 2048, device="cuda")
    torch.compile(lambda x: launch(x + 1).sin())(x)
    torch.compile(lambda x: launch(x + 2, 3).sin())(x)
    x = torch.randn(2**20 + 8, 2048, device="cuda", dtype=torch.float16)
    Cube.apply(x, False)
    Cube.apply(x, True)
    """
    result = project.cli("check", "--json", "--", project.write("large.py", body))
    found = json.loads(result.out)
    named = {(each["line"], each["relation"]) for each in found["findings"]}
    assert named == {("large.py:18", "unwritten"), ("large.py:21", "rows")}
    assert {each["operator"] for each in found["kernels"]} == {"cube", "Cube"}


@pytest.mark.gpu
@pytest.mark.parametrize("strays", ["forward", "backward"])
def test_a_kernel_that_faults_the_gpu_is_named(project, strays):
    body = f"""\
    import torch, triton
    import triton.language as tl
    @triton.jit
    def double(x, y, far):
        at = tl.arange(0, 64)
        tl.store(y + at, 2 * tl.load(x + at + far))
    def launch(x, name):
        y = torch.empty_like(x)
        double[(1,)](x, y, 2**44 if name == "{strays}" else 0)
        return y
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: launch(x, "forward"))
        backward = staticmethod(lambda ctx, g: launch(g.contiguous(), "backward"))
    y = Double.apply(torch.randn(64, device="cuda", requires_grad=True))
    y.sin().sum().backward()
    torch.cuda.synchronize()
    """
    found = json.loads(project.cli("check", "--json", "--", project.write("stray.py", body)).out)
    assert [(each["operator"], each["line"], each["outcome"]) for each in found["findings"]] == [
        ("Double", "stray.py:14", "error")
    ]


@pytest.mark.gpu
def test_a_launch_through_wrap_triton_is_judged_outside_a_graph(project):
    body = """\
    import torch, triton
    import triton.language as tl
    @triton.jit
    def scale(x, y, factor):
        tl.store(y + tl.arange(0, 64), factor * tl.load(x + tl.arange(0, 64)))
    def launch(x, factor):
        y = torch.empty_like(x)
        torch.library.wrap_triton(scale)[(1,)](x.contiguous(), y, factor)
        return y
    class Triple(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: launch(x, 3.0))
        backward = staticmethod(lambda ctx, g: launch(g, 2.0))
    Triple.apply(torch.randn(64, device="cuda", requires_grad=True)).sin().sum().backward()
    """
    found = json.loads(project.cli("check", "--json", "--", project.write("wrap.py", body)).out)
    assert [(e["operator"], e["relation"]) for e in found["findings"]] == [("Triple", "derivative")]
    assert not [each for each in found["coverage"]["unchecked"] if each["gap"]]
