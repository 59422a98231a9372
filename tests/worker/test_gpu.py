"""The harness on a real GPU. Some of these fault the device on purpose."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, step_case
from torchrepro.shared.messages.outcomes import Outcome

pytestmark = pytest.mark.gpu

ILLEGAL_ACCESS = """
far = torch.empty(0, device=x.device)
far.set_(torch._C._construct_storage_from_data_pointer(0xDEAD0000, x.device, 32), 0, (8,), (1,))
y = y + far
"""
KERNELS = """
@case(reference=None)
def kernels(make):
    conv, x = make.module(nn.Conv2d(64, 64, 3)), make.randn(16, 64, 56, 56, requires_grad=True)
    q = make.randn(2, 4, 128, 64, dtype=torch.bfloat16)
    # In the set-up, because the harness's own profiler watches the step.
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        conv(x).sum().backward()
        F.scaled_dot_product_attention(q, q, q)
        torch.cuda.synchronize()
    launched = [e.name for e in profile.events() if "CUDA" in str(e.device_type)]
    import json; json.dump(launched, open(%r, "w"))
    return lambda: {"y": conv(x), "z": F.scaled_dot_product_attention(q, q, q)}
"""
SYSTEM_CUDNN = Path("/usr/lib/x86_64-linux-gnu/libcudnn.so.9")


def test_exactly_the_planted_cells_fail(project):
    planted = {
        "before": "pass",
        "device_assert": "y = x[torch.tensor([99], device=x.device)]",
        "illegal_access": ILLEGAL_ACCESS,
        "hang": "torch.cuda._sleep(1 << 50)",
        "too_big": "torch.empty(1 << 40, device=x.device)",
        "after": "pass",
    }
    project.case("".join(step_case(body, name, "timeout=8") for name, body in planted.items()))
    project.pytest("-n", "4", "--repro-mode=cuda-cudnn-default")
    cells = {cell.case: cell for cell in project.runs()[0].cells}
    outcomes = [cells[name].outcome.value for name in planted]
    assert outcomes == ["pass", "error", "error", "timeout", "oom", "pass"]
    assert "device-side assert" in cells["device_assert"].signature
    assert "illegal memory access" in cells["illegal_access"].signature


def test_a_fault_is_named_though_something_else_raised_first(run_case):
    cell = run_case(step_case(ILLEGAL_ACCESS + "raise ValueError('first')"), "cuda-native")
    assert cell.signature == "ValueError: first"
    assert "had faulted by then: CUDA error: an illegal memory access" in cell.message


def test_native_launches_no_cudnn_kernel_and_benchmark_mode_autotunes(project, run_case):
    record, launched, backends = project.path / "kernels.json", {}, {}
    for mode in ("native", "cudnn-default", "cudnn-benchmark"):
        backends[mode] = run_case(KERNELS % str(record), f"cuda-{mode}").backend
        launched[mode] = json.loads(record.read_text())
    print({mode: len(names) for mode, names in launched.items()})
    assert not [name for name in launched["native"] if "cudnn" in name or "implicit_gemm" in name]
    assert ["cudnn" in each for each in backends.values()] == [False, True, True]
    assert len(launched["cudnn-benchmark"]) > 3 * len(launched["cudnn-default"]) > 0


def test_the_founding_batchnorm_no_longer_reaches_cudnn(run_case):
    path = ROOT / "cases/forum/case_batchnorm_long_view.py"
    variants = ("reported", "rows_880801", "rows_880802")
    backends = [run_case(path, "cuda-cudnn-default", variant).backend for variant in variants]
    assert backends == [("native",), ("cudnn",), ("native",)]


def test_the_limit_follows_tf32(run_case):
    path = ROOT / "cases/forum/case_mnist_hessian_vector.py"
    cells = [run_case(path, f"cuda-{m}") for m in ("native", "cudnn-no-tf32", "cudnn-default")]
    assert [cell.precision for cell in cells] == ["float32", "float32", "tf32"]


@pytest.mark.parametrize("reference", ["cpu", "same-device"])
def test_outputs_are_judged_alike_on_the_host_and_on_the_gpu(run_case, reference):
    source = f"""
    @case(reference={reference!r})
    def both(make):
        x = make.randn(5_000_000)
        y = x.clone()
        y[7] += not make.is_reference
        return lambda: {{"large": y, "small": y[:100], "right": x, "right_too": x[:100]}}
    """
    assert [each.name for each in run_case(source, "cuda-native").errors] == ["large", "small"]


def test_timings_wait_for_the_gpu(run_case):
    body = "torch.cuda._sleep(50_000_000); torch.empty(64 << 20, device=x.device)"
    timing = run_case(step_case(body), "cuda-native", timed=True).timing
    assert min(timing.samples_s) > 0.01  # That many cycles, at up to 5 GHz.
    assert timing.peak_bytes >= 256 << 20


def test_workers_that_together_outgrow_the_card_all_pass(project, runner):
    gib = int(0.4 * runner.machine.gpus[0].free_gib)
    body = f"held = torch.empty({gib} << 30, dtype=torch.uint8, device=x.device); time.sleep(1)"
    declared = [step_case(body, f"declared{n}", f"memory={gib}") for n in range(3)]
    project.case("".join(declared + [step_case(body, f"undeclared{n}") for n in range(3)]))
    assert project.pytest("-n", "6", "--repro-mode=cuda-native", "--repro-no-timing").status == 0


def test_a_cpu_mode_sees_no_gpu(run_case):
    assert run_case(step_case("assert not torch.cuda.is_available()")).outcome is Outcome.PASS


@pytest.mark.skipif(not os.path.exists(SYSTEM_CUDNN), reason="the system has no second cuDNN")
def test_the_systems_cudnn_can_be_laid_over_this_torch(project):
    cell = "mnist_hessian_vector[reported-cuda-cudnn-default]"
    assert project.cli("run", cell, "--env", "system-cudnn").status == 0
    assert project.runs()[0].cells[0].backend == ("cudnn",)


BUSY = "import torch; x = torch.ones(1, device='cuda'); print(flush=True)\nwhile 1: x.add(1).item()"


def test_a_timing_beside_another_programs_kernels_is_marked_disturbed(run_case):
    with subprocess.Popen([sys.executable, "-c", BUSY], stdout=subprocess.PIPE) as other:
        try:
            other.stdout.readline()
            timing = run_case(step_case("pass"), "cuda-native", timed=True).timing
        finally:
            other.kill()
    assert timing.disturbed and timing.device_s
