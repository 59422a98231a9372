"""`shrink`, `export` and `bisect` of compile cells."""

import json
import sys

import pytest

from support import ROOT
from torchrepro.features.export import trial, writing
from torchrepro.features.shrink import stages
from torchrepro.model.cells import modes
from torchrepro.services.execution import first_failure

CASES = ROOT / "tests" / "worker" / "compiled_cases.py"
PLANTED = """
@case(compiled={compiled})
def planted(make):
    from torch._inductor import config, lowering
    {fault}
    x = make.randn(8)
    {run}
    return lambda: {{"y": run(x)}}
"""
RUN = "run = make.compile(lambda x: (x * 2).relu() + 1, fullgraph=True)"
LOWERING = "config.cpp.inject_relu_bug_TESTING_ONLY = 'accuracy'"
PASS = (
    "config.post_grad_custom_post_pass = lambda graph: [setattr(each, 'target', "
    "torch.ops.aten.neg.default) for each in graph.nodes if each.name == 'relu']"
)


def first(runner, word):
    every = modes.select(["cpu"], compiled=True)
    jobs = first_failure.jobs(runner, str(word), modes.select(["cpu"]), compiled_modes=every)
    return first_failure.first(runner, jobs, print)


def planted(project, fault, run=RUN, compiled=True):
    return project.case(PLANTED.format(fault=fault, run=run, compiled=compiled))


@pytest.mark.parametrize(
    ("fault", "run", "expected"),
    [
        ("pass", "run = lambda x: x + make.is_reference", (None, None, None)),
        (
            "pass",
            "run = make.compile(lambda x: x * (2 + torch.compiler.is_dynamo_compiling()))",
            ("Dynamo", None, None),
        ),
        pytest.param(
            "torch._inductor.lowering.decompositions[torch.ops.aten.relu.default] = torch.neg; "
            "torch._inductor.decomposition.fast_random_decomps.cache_clear()",
            RUN,
            ("AOTAutograd", "decomposition", "<OpOverload(op='aten.relu', overload='default')>"),
            marks=pytest.mark.long,
        ),
        pytest.param(
            PASS,
            RUN,
            ("Inductor", "post_grad_passes", "post_grad_custom_post_pass"),
            marks=pytest.mark.long,
        ),
    ],
    ids=["eager", "dynamo", "decomposition", "pass"],
)
def test_the_stage_is_named(fault, run, expected, project, runner):
    job, cell = first(runner, planted(project, fault, run))
    found = stages.culprit(runner, job, cell)
    assert job.mode.compiled
    assert (found.stage, found.subsystem, found.step) == expected
    if found.subsystem == "post_grad_passes":
        working = [each.workaround for each in stages.attempts(runner, job, found) if each.works]
        assert any("TORCH_BISECT_SUBSYSTEM=post_grad_passes" in each for each in working)


@pytest.mark.long
def test_shrink_names_the_lowering_and_a_way_round(project):
    report = json.loads(project.cli("shrink", planted(project, LOWERING), "--json").out)
    found = report["compiler"]
    assert (found["stage"], found["subsystem"], found["step"]) == ("Inductor", "lowerings", "relu")
    works = {each["name"]: each["works"] for each in report["ways"]}
    assert works["torch._inductor.lowering.make_fallback(torch.ops.aten.relu)"]
    assert not works["torch._inductor.config.pattern_matcher = False"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("run", "compiled", "form"),
    [(RUN, True, 0), (RUN, True, 1), ("run = lambda x: x.relu() + 1", False, 0)],
    ids=["short", "full", "whole step"],
)
def test_an_exported_script_compiles_and_fails(run, compiled, form, project, runner):
    path = planted(project, LOWERING, run, compiled)
    job, cell = first(runner, f"{path}::planted[reported-cpu-compile]")
    short, full = writing.forms(runner, job, cell)
    assert "torch.compile(" in short
    assert trial.run(runner, job, cell, (short, full)[form]).reproduced


def test_a_side_effect_is_exported_in_full(runner, project):
    path = project.write("case_effects.py", CASES.read_text())
    job, cell = first(runner, f"{path}::copy_becomes_a_view")
    (full,) = writing.forms(runner, job, cell)
    assert "side_effects" in full


@pytest.mark.long
def test_bisect_follows_a_compiled_cases_compile_cell(project):
    planted(project, f"if 'BROKEN' in os.environ: {LOWERING}")
    for name, variables in (("old", ""), ("new", "export BROKEN=1; ")):
        project.write(name, f'#!/bin/sh\n{variables}exec {sys.executable} "$@"').chmod(0o755)
    words = ("--python=./old", "--python=./new", "--repeat=1", "--json")
    result = project.cli("bisect", "case_mine.py", *words)
    assert result.status == 0
    assert json.loads(result.out)["mode"] == "cpu-compile"
