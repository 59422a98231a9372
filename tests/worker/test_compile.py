"""The compile modes, with the real compiler."""

import ast
import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from torchrepro.model.cells.modes import MODES
from torchrepro.services import cache
from torchrepro.services.execution import compiling
from torchrepro.services.execution.runner import Job, Runner, Settings
from torchrepro.services.interpreter import Interpreter
from torchrepro.shared.messages.case_info import VariantInfo
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.messages.progress import COMPILING_S

CASES = Path(__file__).with_name("compiled_cases.py")
NAMES = [
    each.name for each in ast.parse(CASES.read_text()).body if getattr(each, "decorator_list", None)
]
BOTH = ["cpu-compile", pytest.param("cuda-compile", marks=pytest.mark.gpu)]
ERFINV_TAIL = """
@case()
def tail(make):
    p = make.tensor([1 - 2.0**-bits for bits in range(38, 54)], dtype=torch.float64)
    run = torch.compile(lambda p: p.erfinv() * {factor})
    return lambda: {{"y": p.erfinv() if make.is_reference else run(p)}}
"""


def job_of(runner, name, mode="cpu-compile"):
    case = next(each for each in runner.cases(CASES) if each.name == name)
    return Job(case, case.variants[0], MODES[mode])


@pytest.mark.parametrize("mode", BOTH)
@pytest.mark.parametrize("name", NAMES)
def test_each_case_gets_what_its_docstring_says(name, mode, runner):
    job = job_of(runner, name, mode)
    if job.mode.device not in job.variant.devices:
        pytest.skip("it is about the C++ backend")
    outcome, _, phrase = job.case.trigger.partition(": ")
    cell = runner.run(job)
    assert cell.outcome.value == outcome, cell.message
    assert re.search(phrase, repr(cell))


def test_other_modes_compile_nothing(runner):
    cell = runner.run(job_of(runner, "wrong_lowering", "cpu-onednn"))
    assert (cell.outcome, cell.backend) == (Outcome.PASS, ("native",))


@pytest.mark.parametrize("mode", BOTH)
def test_compile_time_is_first_step_time(mode, runner):
    timing = runner.run(job_of(runner, "function", mode), Settings(timed=True)).timing
    assert timing.first_s > 10 * timing.median_s


@pytest.mark.parametrize(
    "mode", ["cpu-compile", pytest.param("cpu-onednn", marks=pytest.mark.long)]
)
def test_the_compilers_tracing_is_not_the_steps_precision(mode, run_case):
    """A factor that no earlier run has used keeps the first cell's cache cold."""
    source = ERFINV_TAIL.format(factor=1.001 + int.from_bytes(os.urandom(4), "big") * 1e-14)
    cold, warm = run_case(source, mode), run_case(source, mode)
    assert (cold.outcome, cold.precision) == (Outcome.WRONG, "float64")
    assert (cold.signature, cold.backend) == (warm.signature, warm.backend)


def test_a_warm_cache_does_not_skip_the_compilers_passes(run_case, project):
    source = """
        @case(compiled=True)
        def lowered(make):
            from torch._inductor import lowering
            if os.path.exists(os.path.join(os.path.dirname(__file__), "broken")):
                lowering.lowerings[torch.ops.aten.mul.Tensor] = lambda *_: 1 / 0
            run, x = make.compile(lambda x: x * 2), make.randn(8)
            return lambda: {"y": run(x)}
    """
    assert run_case(source, "cpu-compile").outcome is Outcome.PASS
    project.write("broken", "")
    assert run_case(source, "cpu-compile").signature == (
        "compiling failed: LoweringException: ZeroDivisionError: division by zero, "
        "for aten.mul.Tensor"
    )


@pytest.mark.parametrize(
    ("call", "outcome"), [("torch.compile(double)", Outcome.PASS), ("double", Outcome.SKIP)]
)
def test_a_plain_script_passes_only_if_it_compiles(call, outcome, project, runner):
    source = f"import torch\ndouble = lambda x: x * 2\nassert {call}(torch.ones(8)).sum() == 16"
    (case,) = runner.cases(project.write("bug.py", source))
    cell = runner.run(Job(case, VariantInfo(), MODES["cpu-compile"]))
    assert (cell.outcome, "inductor" in cell.backend) == (outcome, outcome is Outcome.PASS)


@pytest.mark.long
def test_a_shell_that_turns_dynamo_off_and_a_cache_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TORCHREPRO_CACHE", str(tmp_path / "file"))
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    off = dict.fromkeys(["TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"], "1")
    with Runner(Interpreter(env=off), Settings(timed=False)) as runner:
        cell = runner.run(job_of(runner, "function"))
    assert (cell.outcome, cell.backend) == (Outcome.PASS, ("inductor",))


def test_each_stack_and_compiler_has_a_cache_of_its_own(runner, tmp_path):
    machine, spare = runner.machine, tmp_path / "spare"

    def folder(environment=(), **stack):
        other = dataclasses.replace(machine, stack=dataclasses.replace(machine.stack, **stack))
        found = compiling.variables(other, "cpu", dict(environment), spare)
        return Path(found["TORCHINDUCTOR_CACHE_DIR"])

    others = [folder(torch="2.0.0"), folder(gpu="another"), folder({"CXX": sys.executable})]
    assert folder() == folder()
    assert len({folder(), *others}) == 4
    assert folder() in [entry.folder for entry in cache.entries()]
    assert folder({"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}).parent == tmp_path
    assert folder({"TORCHINDUCTOR_CACHE_DIR": os.devnull}) == spare


def test_a_build_that_dies_leaves_no_binary(tmp_path, monkeypatch):
    from torchrepro.worker.backend import toolchain

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(subprocess, "run", toolchain._run_whole)
    target = tmp_path / "kernel.so"
    for ending, exists in (("kill -9 $$", False), ("true", True)):
        subprocess.run(["sh", "-c", f'echo half > "$1"; {ending}', "-o", str(target)], check=False)
        assert target.exists() is exists


def test_limits_allow_for_the_compiler_unless_a_compiled_case_has_its_own(runner):
    job = job_of(runner, "function")
    assert job.time_limit > COMPILING_S
    assert dataclasses.replace(job, variant=VariantInfo(timeout=5)).time_limit > COMPILING_S
    assert dataclasses.replace(job, variant=VariantInfo(timeout=5, compiled=True)).time_limit == 5


def test_a_torch_without_a_compiler_is_a_skip(runner):
    old = dataclasses.replace(runner.stack, torch="1.13.1")
    obstacle = dataclasses.replace(runner.machine, stack=old).obstacle
    assert "torch 2.0 or newer" in obstacle(VariantInfo(), MODES["cpu-compile"]).message
    assert obstacle(VariantInfo(), MODES["cpu-onednn"]) is None


@pytest.mark.parametrize("mode", BOTH)
def test_a_compile_cell_is_a_fork_and_starts_no_workers(mode, run_case):
    source = """
        @case(compiled=True)
        def alone(make):
            from torchrepro.worker.process import descendants
            run, x = make.compile(lambda x: x * 2), make.randn(8)

            def step():
                y = run(x)
                make.note(f"{sys.argv[1]}, {len(descendants.children())} children")
                return {"y": y}

            return step
    """
    cell = run_case(source, mode)
    assert (cell.outcome, cell.notes) == (Outcome.PASS, ("server, 0 children",))
