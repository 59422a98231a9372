"""`torchrepro export`: scripts that fail as their case does, and pass when it is mended."""

import json
import os
import re
import shlex
import subprocess
import sys
import time

import pytest

from support import cell, step_case
from torchrepro.features.export import trial, writing
from torchrepro.features.export.sources import Preamble
from torchrepro.model.cells import modes
from torchrepro.model.cells.cases import on_request
from torchrepro.services import catalog
from torchrepro.services.execution import first_failure
from torchrepro.services.execution.runner import Job
from torchrepro.shared.messages.case_info import CaseInfo, VariantInfo

ONE_MODE = ("--mode", "cpu-native")
# Wrong only with the mode's flag, and only while the file `broken` exists.
CONVOLUTION = """
@case(variants={{"small": {{}}, "wide": {{"width": 9, "dtype": torch.float64}}}})
def planted(make, *, width: int = 5, dtype=torch.float32):
    conv = make.module(nn.Conv1d(2, 3, 3), dtype)
    x = make.randn(2, 2, width, dtype=dtype, requires_grad=True)

    def step():
        y = conv(x)
        if not (make.is_reference or torch.backends.mkldnn.enabled) and os.path.exists({broken!r}):
            {fault}
        return {{"y": y, **make.grads(y, {{**dict(conv.named_parameters())}})}}

    return step
"""
OWN_MODULE = """\
import torchrepro
from os.path import *
WORDS = '''two\\n lines'''
def refuse():
    global WORDS
    assert torchrepro.Make and basename
    raise ValueError(WORDS)
"""
FIFTY_LAYERS = """\
import torch
from torch import nn
from torch.nn import functional as F

class Warp(nn.Module):
    def forward(self, x):
        grid = torch.rand(len(x), {out}, {out}, 2, device=x.device) * 2 - 1
        return F.grid_sample(x.to({dtype}), grid.to({dtype}), align_corners=True).float()

def blocks(count):
    return [f() for _ in range(count) for f in (lambda: nn.Conv2d(1, 1, 3, padding=1), nn.Tanh)]

model = nn.Sequential(*blocks({before}), Warp(), nn.BatchNorm2d(1), *blocks(24 - {before}))
assert len(model) == 50
with torch.set_grad_enabled({trains}):
    y = model.to("{device}")(torch.rand({batch}, 1, {size}, {size}, device="{device}"))
"""


def alone(script):
    """Run a script where torchrepro cannot be imported."""
    shadow = script.parent / "shadow"
    shadow.mkdir(exist_ok=True)
    (shadow / "torchrepro.py").write_text("raise ImportError('not installed')")
    env = {**os.environ, "PYTHONPATH": str(shadow)}
    command = [sys.executable, str(script)]
    return subprocess.run(command, cwd=shadow, env=env, capture_output=True, text=True)


def planted(project, fault):
    broken = project.write("broken", "")
    return project.case(CONVOLUTION.format(broken=str(broken), fault=fault)), broken


def in_a_fork(runner, script):
    """Far quicker than a new interpreter."""
    case = CaseInfo(script.stem, str(script), "", (VariantInfo(),), is_script=True)
    return runner.run(Job(case, VariantInfo(), modes.MODES["cpu-onednn"]))


def test_it_writes_a_script_and_a_report_and_says_that_it_reproduced(project):
    path, broken = planted(project, "y = y * 1.01")
    result = project.cli("export", f"{path}::planted[wide]", *ONE_MODE, "--set", "width=4")
    script = project.path / "repro_planted.py"
    assert result.status == 0 and "\nreproduced: AssertionError: y is wrong" in result.out
    assert "(4, torch.float64)" in script.read_text() and "make" not in script.read_text()
    assert script.read_text().count("assert") == 1
    report = script.with_suffix(".md").read_text()
    for fact in ("y off by 1e-2", "torch 2.", "| `cpu-onednn` | `pass` |", "```python"):
        assert fact in report
    assert re.search(r"(?m)^(?!\s*if ).*" + re.escape(str(project.path)), report) is None
    broken.unlink()
    ended = alone(script)
    assert (ended.returncode, ended.stdout) == (0, "No failure.\n")


@pytest.mark.parametrize("form", ["short", "full"])
@pytest.mark.parametrize(
    "fault",
    [
        "y = y * 1.01",
        "y = y / 0 * 0",
        "y = y.detach() + 2 * (y - y.detach())",
        "y.view(7)",
        "ctypes.string_at(0)",
        "assert y.sum() == 7",
    ],
)
def test_each_form_fails_as_its_case_does_and_passes_once_mended(project, runner, form, fault):
    path, broken = planted(project, fault)
    job, seen = first_failure.first(
        runner, first_failure.jobs(runner, str(path), modes.select(["cpu"])), print
    )
    assert (job.mode.name, seen.outcome.failed) == ("cpu-native", True)
    short, full = writing.forms(runner, job, seen)
    script = project.write("exported.py", "")
    script.write_text(short if form == "short" else full)
    assert not re.search(r"(?m)^\s*(from|import) torchrepro", script.read_text())
    assert trial.agrees(seen, in_a_fork(runner, script))
    broken.unlink()
    assert in_a_fork(runner, script).outcome.value == "pass"


def test_the_users_own_module_goes_into_the_script(project, runner):
    project.write("layers.py", OWN_MODULE)
    path = project.case("import layers\n" + step_case("layers.refuse()"))
    job, seen = first_failure.first(
        runner, first_failure.jobs(runner, str(path), modes.select(["cpu"])), print
    )
    (only,) = writing.forms(runner, job, seen)
    script = project.write("elsewhere/exported.py", "")
    script.write_text(only)
    assert in_a_fork(runner, script).message == "ValueError: two\n lines"


def test_a_case_with_no_failure_to_take_limits_from_gets_the_judge(project, runner):
    path, _ = planted(project, "pass")
    job = first_failure.jobs(runner, str(path), modes.select(["cpu"]))[0]
    for outcome in ("pass", "skip"):
        (only,) = writing.forms(runner, job, cell(outcome=outcome))
        assert "reproduce(__file__" in only


@pytest.mark.parametrize(
    ("use", "is_short"),
    [
        ('make.grads(x.square().sum(), {"x": x})', True),
        ("make.grads(x * x, named, cotangent=make.cotangent(x), create_graph=True)", True),
        ("make.grads(x * x, [x])", False),
        ("make.grads(layer(x), layer)", False),
        ('{"y": x.to(make.dtype(torch.float32))}', False),
    ],
)
def test_only_what_is_one_call_of_torch_takes_the_short_form(project, runner, use, is_short):
    source = f"""
    @case()
    def planted(make):
        x, layer = make.randn(3, requires_grad=True), make.module(nn.Linear(3, 3))
        named = {{"x": x}}

        def step():
            raise ValueError(*{use})

        return step
    """
    (job,) = first_failure.jobs(runner, str(project.case(source)), modes.select(["cpu-native"]))
    seen = runner.run(job)
    scripts = writing.forms(runner, job, seen)
    assert (len(scripts) == 2) is is_short
    script = project.write("exported.py", "")
    script.write_text(scripts[0])
    assert seen.message.startswith("ValueError: ")
    assert in_a_fork(runner, script).message == seen.message


@pytest.mark.parametrize(
    ("outcomes", "is_short"), [([], False), (["error", "crash"], True), (["error", "wrong"], False)]
)
def test_a_cell_that_cannot_run_is_short_only_if_known_to_raise(
    project, runner, outcomes, is_short
):
    path, _ = planted(project, "pass")
    known = (f'[[known]]\ncase = "planted"\noutcome = "{each}"\n' for each in outcomes)
    project.write("expectations.toml", "".join(known))
    job = first_failure.jobs(runner, str(path), modes.select(["cpu"]))[0]
    assert (len(writing.forms(runner, job, cell(outcome="skip"))) == 2) is is_short


def test_a_script_that_ends_another_way_is_not_a_reproduction():
    wrong = cell(outcome="wrong", signature="y off by 1e-3")

    def said(words):
        return cell(outcome="wrong", message=f"AssertionError: {words}")

    assert trial.agrees(wrong, said("y is wrong: Tensor-likes are not close!"))
    assert trial.agrees(wrong, said("y off by 1e-3: overall error 0.0012"))
    assert not trial.agrees(wrong, said("y2 is wrong: Tensor-likes are not close!"))
    assert not trial.agrees(wrong, cell(outcome="error", message="RuntimeError: y is wrong"))
    assert not trial.agrees(wrong, cell())
    assert not trial.agrees(
        cell(outcome="error", signature="a"), cell(outcome="error", signature="b")
    )


@pytest.mark.parametrize("mode", modes.MODES.values(), ids=modes.MODES)
@pytest.mark.parametrize("attention", [None, "cudnn"])
def test_the_scripts_flags_are_the_modes_own(mode, attention, runner):
    import torch

    from torchrepro.worker.backend import flags

    backends, cuda = torch.backends, torch.backends.cuda
    owner = backends.cudnn if mode.device == "cuda" else backends.mkldnn
    switches = [(backends.mkldnn, "enabled")]
    switches += [
        (backends.cudnn, n) for n in ("enabled", "benchmark", "deterministic", "allow_tf32")
    ]
    kinds = ["cudnn", "flash", "mem_efficient", "math"]
    before, threads = [getattr(*each) for each in switches], torch.get_num_threads()

    def state_after(apply):
        try:
            apply()
            state = [getattr(*each) for each in switches if each[0] is owner]
            return state + [
                getattr(cuda, f"{k}_sdp_enabled")() for k in kinds if owner is backends.cudnn
            ]
        finally:
            for (backend, name), value in zip(switches, before, strict=True):
                setattr(backend, name, value)
            for kind in kinds:
                getattr(cuda, f"enable_{kind}_sdp")(True)
            torch.set_num_threads(threads)

    job = Job(CaseInfo("it", "it.py", "", ()), VariantInfo(attention=attention), mode)
    lines = "\n".join(Preamble(job, "", runner.flag_code(job), None).settings(with_attention=True))
    own = state_after(lambda: flags.apply(mode, attention))
    assert state_after(lambda: exec(lines, {"torch": torch})) == own


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--out", "case_mine.py"], "case_mine.py: exists and is no earlier export"),
        (["--out", "README.py"], "README.md: exists and is no earlier export"),
        (["--set", "widht=3"], "did you mean 'width'"),
        (["--set", "width"], "is not NAME=VALUE"),
    ],
)
def test_bad_usage_loses_nothing(project, words, complaint):
    path, _ = planted(project, "pass")
    source, readme = path.read_text(), project.write("README.md", "mine")
    result = project.cli("export", path, *words)
    assert result.status == 2 and complaint in result.err
    assert (path.read_text(), readme.read_text()) == (source, "mine")


def test_a_cell_that_cannot_run_here_is_written_but_not_called_reproduced(project, runner):
    if runner.stack.gpu:
        pytest.skip("it can run here")
    result = project.cli("export", "grid_sample_large_batch", "--mode", "cuda-cudnn-default")
    assert result.status == 125 and "\nnot run: " in result.out
    script = project.path / "repro_grid_sample_large_batch.py"
    assert "It has not been run." in script.with_suffix(".md").read_text()
    assert len(script.read_text().splitlines()) <= 30


@pytest.mark.long
@pytest.mark.parametrize(
    ("source", "options", "ending"),
    [
        (step_case("time.sleep(60)"), ["--timeout", 1], "\nreproduced: no end in time"),
        (step_case("pass"), [], "\nnot reproduced: the case passes here"),
        (step_case("assert 'case_mine' not in __file__"), [], "\nnot reproduced: the script"),
        (
            '@case(variants={"slow": {}, "quick": {"s": 0.001}}, control=Control("quick"))\n'
            "def planted(make, s=0.1):\n"
            '    return lambda: time.sleep(s) or {"y": make.tensor([1.0])}',
            [],
            "\nreproduced: AssertionError: slow: median_s",
        ),
    ],
    ids=["timeout", "pass", "elsewhere", "slow"],
)
def test_other_outcomes(project, source, options, ending):
    result = project.cli("export", project.case(source), *ONE_MODE, *options)
    assert ending in result.out
    assert (result.status == 0) == ending.startswith("\nreproduced")


@pytest.mark.long
def test_a_plain_script_gets_its_modes_flags(project):
    project.write("bug.py", "import torch\nassert torch.backends.mkldnn.enabled, 'off'\n")
    assert project.cli("export", "bug.py", "--mode", "cpu").status == 0
    assert "AssertionError: off" in alone(project.path / "repro_bug.py").stderr


@pytest.mark.long
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", catalog.bundled())
def test_every_failing_bundled_case_reproduces_with_torchrepro_not_installed(
    name, device, project, runner
):
    """Cells that may fault the GPU, and heavy ones, are left to TORCHREPRO_EXPORT_ALL=1."""
    jobs = first_failure.jobs(runner, name, modes.select([device]))
    if not os.environ.get("TORCHREPRO_EXPORT_ALL"):
        jobs = [job for job in jobs if not on_request(job.variant, device)]
    job, seen = first_failure.first(runner, jobs, print) if jobs else (None, cell())
    if not seen.outcome.failed:
        pytest.skip("it does not fail here")
    script = project.path / "exported.py"
    exported = writing.export(runner, job, seen, script)
    print("EXPORTED", name, seen.outcome.value, exported.lines)
    assert exported.trial.reproduced, exported.trial.ending
    ended = alone(script)
    assert ended.returncode not in (0, 125) and "not installed" not in ended.stderr
    if seen.outcome.value in ("error", "wrong"):
        assert exported.trial.ending.split(":")[0].split(".")[-1] in ended.stderr


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "failure"),
    [
        pytest.param(
            {
                "device": "cuda",
                "batch": 70_000,
                "size": 16,  # Under 12, cuDNN takes any batch.
                "dtype": "torch.float32",
                "trains": True,
            },
            "CUDNN_STATUS_NOT_SUPPORTED",
            marks=pytest.mark.gpu,
            id="cudnn",
        ),
        pytest.param({"size": 192}, "y (has NaN|off by|has the wrong Inf)", id="silent"),
        pytest.param({"size": 4096, "batch": 1, "before": 0}, "SIGSEGV", id="segfault"),
    ],
)
def test_from_fifty_layers_to_thirty_lines(project, model, failure):
    usual = {"device": "cpu", "batch": 2, "dtype": "torch.float16", "trains": False, "before": 12}
    model = {**usual, "out": min(model["size"], 64), **model}
    project.write("train.py", FIFTY_LAYERS.format(**model))
    start = time.monotonic()
    project.cli("capture", "--out", "case_model.py", "--", "train.py")
    shrunk = json.loads(project.cli("shrink", "case_model.py", "--json").out)
    exported = project.cli(*shlex.split(shrunk["export"])[1:], "--out", "bug.py")
    lines = (project.path / "bug.py").read_text().splitlines()
    print(f"CHAIN {len(lines)} lines in {time.monotonic() - start:.0f} s", shrunk["arguments"])
    assert shrunk["case"] == "grid_sample_1" and re.search(failure, shrunk["signature"])
    assert exported.status == 0 and len(lines) <= 30
    assert alone(project.path / "bug.py").returncode != 0
    if model["device"] == "cuda":
        assert shrunk["arguments"]["batch"] == 65_536
