"""A verdict is kept from run to run only while nothing that it rests on has changed."""

import dataclasses
import os
import sys

import pytest

from support import step_case
from torchrepro.model.cells.modes import MODES
from torchrepro.services.execution import stack_caches
from torchrepro.services.execution.runner import Job, Settings
from torchrepro.shared.messages.outcomes import Outcome

SPOILT = "calls.append(1); y[3] += os.path.exists(os.path.join(HERE, str(len(calls))))"


@pytest.fixture
def run(project, runner):
    def run(source=None, keeps_verdict=True, **settings):
        source = source or step_case(SPOILT, set_up="calls = []")
        (case,) = runner.cases(project.case(f"HERE = {str(project.path)!r}\n{source}"))
        job = Job(case, case.variants[0], MODES["cpu-native"], keeps_verdict=keeps_verdict)
        return runner.run(job, Settings(timed=False, **settings))

    return run


def was_judged(cell):
    return "reference" in cell.phases_s


def test_the_same_outputs_keep_their_verdict(run):
    first, second = run(), run()
    assert (was_judged(first), was_judged(second)) == (True, False)
    assert dataclasses.replace(second, duration_s=first.duration_s) == first


@pytest.mark.parametrize("call", ["1", "3"])
def test_other_outputs_of_any_call_are_judged_anew(project, run, call):
    assert run().outcome is Outcome.PASS
    project.write(call, "")
    wrong, again = run(), run()
    assert (wrong.outcome, was_judged(wrong)) == (Outcome.WRONG, True)
    assert (again.message, was_judged(again)) == (wrong.message, False)


def test_an_edited_reference_is_used(run):
    source = step_case("y = x * 2")
    assert run(source).outcome is Outcome.PASS
    assert run(source.replace("y = x * 2", "y = x * 3", 1)).outcome is Outcome.WRONG


def test_a_users_case_and_one_that_reads_data_are_always_judged(project, run):
    run()
    assert was_judged(run(keeps_verdict=False))
    assert all(was_judged(run(data=str(project.path))) for _ in range(2))


def test_an_edit_to_any_file_of_torch_or_a_variable_gives_another_folder(project, runner):
    edited = project.write("torch/nn/functional.py", "a = 1")
    machine = dataclasses.replace(runner.machine, torch_file=str(project.path / "torch/x.py"))
    before = stack_caches.judged(machine, {})
    assert stack_caches.judged(machine, {"TERM": "dumb"}) == before
    assert stack_caches.judged(machine, {"LD_PRELOAD": "other.so"}) != before
    edited.write_text("a = 12")
    assert stack_caches.judged(machine, {}) != before


def test_a_torch_with_no_bytecode_gets_it_from_the_cache(project):
    project.write("site/torch/__init__.py", "")
    cache = project.path / "cache"
    env = {"PYTHONDONTWRITEBYTECODE": 1, "TORCHREPRO_CACHE": cache, "TORCHREPRO_SESSION": None}
    env["PYTHONPATH"] = os.pathsep.join([str(project.path / "site"), os.environ["PYTHONPATH"]])
    project.cli("doctor", "--python", sys.executable, env=env)
    assert list(cache.glob("bytecode/**/site/torch/__init__.*.pyc"))
    assert not list(project.path.glob("site/**/*.pyc"))
