"""`compare` with two stacks: one torch behind two launchers, which tell a case its side."""

import itertools
import json
import signal
import sys

import pytest

from support import is_gone, step_case, wait_for
from torchrepro.cli import main
from torchrepro.model.cells.modes import MODES
from torchrepro.services.execution import pairs
from torchrepro.services.execution.runner import Job, Runner
from torchrepro.services.interpreter import Interpreter

MODE = "--mode=cpu-native"
IS_NEW = "os.environ['SIDE'] == 'new'"
ONE_THREAD = "threads=1"


@pytest.fixture(scope="module")
def sides(tmp_path_factory, _own_machine):
    """The commands of these tests join these runners' servers."""
    folder = tmp_path_factory.mktemp("stacks")
    for side in ("old", "new"):
        (folder / side).write_text(f'#!/bin/sh\nSIDE={side} exec "{sys.executable}" "$@"\n')
        (folder / side).chmod(0o755)
    old, new = (Runner(Interpreter(str(folder / s), pairs.SHORT_SPINS)) for s in ("old", "new"))
    with old, new:
        assert old.stack == new.stack
        yield old, new


@pytest.fixture
def stacks(sides):
    return [f"--python={each.interpreter.python}" for each in sides]


def test_one_command_finds_what_broke_and_what_slowed(project, stacks):
    once = f"if {IS_NEW} and os.path.exists('ran'): os.abort()\nif {IS_NEW}: open('ran', 'w')"
    project.case(
        step_case(f"time.sleep(0.012 if {IS_NEW} else 0.002)", "slows", ONE_THREAD)
        + step_case(f"if {IS_NEW}: os.abort()", "crashes")
        + step_case("pass", "crashes_later", set_up=f"if not make.is_reference: exec({once!r})")
        + step_case("os.abort()", "left_out")
    )
    result = project.cli("compare", *stacks, "case_mine.py", MODE, "-k", "not left", "--json")
    answer = json.loads(result.out)
    assert result.status == 1
    assert [each["case"] for each in answer["new_failures"]] == ["crashes", "crashes_later"]
    assert [each["case"] for each in answer["slower"]] == ["slows"]
    (ratio,) = answer["ratios"]
    assert 1 < ratio["interval"][0] < ratio["ratio"] < ratio["interval"][1]
    old, new = (
        {each.header.id: each for each in project.runs()}[answer[s]["id"]] for s in ("old", "new")
    )
    assert old.finished and [each.outcome.value for each in old.cells] == ["pass"] * 3
    assert [each.outcome.value for each in new.cells] == ["pass", "crash", "crash"]


def test_the_sides_never_overlap_and_each_goes_first_as_often(project, sides):
    log = project.path / "log"
    note = f"open({str(log)!r}, 'a').write(os.environ['SIDE'][0])"
    path = project.case(step_case(f"{note}; time.sleep(0.031); {note}", options=ONE_THREAD))
    (case,) = sides[0].cases(path)
    job = Job(case, case.variants[0], MODES["cpu-native"])
    assert pairs.time_in_turn([pairs.Side(each, job) for each in sides], 6).is_interleaved
    marks = log.read_text()
    assert all(len(list(same)) % 2 == 0 for _, same in itertools.groupby(marks))
    calls = marks[-24::2]
    assert sorted(calls[at : at + 2] for at in range(0, 12, 2)) == ["no"] * 3 + ["on"] * 3


def test_ctrl_c_keeps_the_finished_cells_and_leaves_no_child(project, stacks):
    hang = "if os.path.exists('judged'): open('pid', 'w').write(str(os.getpid())); time.sleep(600)"
    mark = f"if make.is_reference and {IS_NEW}: open('judged', 'w')"
    project.case(step_case("assert False", "first") + step_case(hang, "second", set_up=mark))
    process = project.start("torchrepro", "compare", *stacks, "case_mine.py", MODE)
    pid = project.path / "pid"
    child = int(wait_for(lambda: pid.exists() and pid.read_text()))
    process.send_signal(signal.SIGINT)
    result = project.finish(process)
    assert result.status == 130 and "Traceback" not in result.err
    assert "the finished cells are in results/" in result.err
    assert [(len(each.cells), each.finished) for each in project.runs()] == [(1, None)] * 2
    wait_for(lambda: is_gone(child))


def test_what_names_no_cell_is_not_passed_over(project, stacks):
    project.case(step_case("pass"))
    project.case(step_case("os.abort()").partition("\n")[2], "case_undecorated.py")
    words = ["compare", *stacks, MODE, "--no-timing", "case_mine.py"]
    result = project.cli(*words, "case_mine.py::plantd")
    assert result.status == 2 and "did you mean 'planted'" in result.err
    result = project.cli(*words, "case_undecorated.py")
    assert result.status == 125 and "holds no function decorated" in result.out


def test_a_stack_that_does_not_import_is_named(project, stacks):
    broken = project.write("broken", f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
    broken.chmod(0o755)
    result = project.cli(
        "compare", stacks[0], f"--python={broken}", project.case(step_case("pass"))
    )
    assert result.status == 125 and not project.runs()
    assert "the new stack: " in result.err and "No module named 'torch'" in result.err


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["latest"], "name two runs"),
        (["a", "b", "--mode=cpu"], "--mode goes with two stacks"),
        (["--python=a"], "twice in all"),
        (["--python=a", "--env=b", "-k", "x and"], "-k 'x and'"),
        (["--python=a", "--env=b", "--seed=-1"], "the seed must be"),
        (["--python=a", "--env=b", "--no-timing", "--fail-on-slower"], "needs timings"),
        (["--python=/no/such", "--env=b"], "the old stack: /no/such: no such interpreter"),
    ],
)
def test_slips_are_refused_before_anything_runs(words, said, capsys, tmp_path):
    assert main(["compare", *words, f"--results={tmp_path}"]) == 2
    assert said in capsys.readouterr().err
