"""`run`, `list` and `doctor`, as a user types them."""

import getpass
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch

from support import ROOT, Project, step_case

QUICK = ("--mode", "cpu-native", "--no-timing")
NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "TORCHREPRO_SESSION": None}


@pytest.mark.parametrize(
    ("bodies", "status"),
    [
        (["pass", "make.skip('no')"], 0),
        (["y = -y", "return {}"], 1),
        (["pass", "return {}"], 125),
        (["make.skip('no')"], 125),
    ],
)
def test_the_exit_status(project, bodies, status):
    project.case("".join(step_case(body, f"case{i}") for i, body in enumerate(bodies)))
    assert project.cli("run", ".", *QUICK).status == status


def test_the_exit_status_when_stopped_early_or_with_nothing_selected(project):
    project.case(step_case("y = -y", "bad") + step_case("pass"))
    assert project.cli("run", ".", *QUICK, "-x", "-n", "1").status == 1
    assert project.cli("run", ".", *QUICK, "-k", "nothing").status == 125
    assert project.cli("run", ".", *QUICK, "-k", "(((").status == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "batchnorm_long_veiw"], "did you mean 'batchnorm_long_view'"),
        (["run", "maml_second_order[tiny-cpu]"], "did you mean 'maml_second_order[tiny-cpu-"),
        (["run", "--mode", "cuda-cudnn"], "did you mean 'cuda-cudnn-"),
        (["run", "missing.py"], "missing.py: no such file"),
        (["run", "."], "holds no case_*.py file"),
        (["run", "--python", "/no/python"], "no such interpreter"),
        (["run", "--results", "/proc/results"], "results cannot be written"),
        (["list", "maml_second_order", "--family", "conf"], "did you mean 'conv'"),
        (["rnu"], "did you mean 'run'"),
    ],
)
def test_bad_usage_gets_one_line(project, words, message):
    result = project.cli(*words)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err


def test_an_interpreter_with_no_torch_is_not_given_the_harnesss_own(project):
    venv.create(project.path / "bare")
    ours = f"{Path(torch.__file__).parent.parent}:{ROOT / 'harness'}"
    for verb in ("run", "doctor"):
        result = project.cli(verb, "--python", "bare", env={"PYTHONPATH": ours})
        assert (result.status, result.err.count("\n")) == (125, 1)
        assert "No module named 'torch'" in result.err


def test_require_cuda_with_none(project, runner):
    project.case(step_case("pass"))
    result = project.cli("run", ".", "--require-cuda", env=NO_GPU if runner.stack.gpu else {})
    assert result.status == 125
    assert "CUDA is required" in result.out


def test_the_users_pytest_settings_and_tests_have_no_part(project):
    project.case(step_case("pass"))
    project.write("pytest.ini", "[pytest]\naddopts = --no-such-option")
    for name in ("conftest.py", "test_mine.py"):
        project.write(name, "raise SystemExit(3)")
    assert project.cli("run", ".", *QUICK, env={"PYTEST_ADDOPTS": "--nor-this"}).status == 0


def test_the_again_line_runs_that_one_cell_from_an_awkward_path(project):
    project.case(step_case("y = -y", options="variants={'a': {}, 'b': {}}"), "mes cas é/case_x.py")
    long_tmp = project.path / ("t" * 200)
    long_tmp.mkdir()
    env = {"TMPDIR": long_tmp, "TORCHREPRO_SESSION": None}
    first = project.cli("run", "mes cas é", *QUICK, "--seed", "7", env=env)
    again = shlex.split(re.search(r"again +torchrepro (.*)", first.out)[1])
    assert project.cli(*again).status == 1
    assert project.outcomes() == {"planted[a-cpu-native]": "wrong"}
    assert project.runs()[-1].header.seed == 7


def test_files_as_people_write_them(project):
    """In a folder that pytest refuses, with `case` from a helper, beside a file that is no case."""
    folder = "proj [old]"
    project.write(f"{folder}/case_tools.py", "from torchrepro import case")
    project.write(f"{folder}/case_mine.py", "from case_tools import case\n" + step_case("y = -y"))
    project.write(f"{folder}/case_study.py", "raise SystemExit('not ours')")
    project.case(step_case("pass", "built"), f"{folder}/build/case_built.py")
    first = project.cli("run", folder, *QUICK, "-n2", "-k", "old")
    assert project.outcomes() == {
        "planted[reported-cpu-native]": "wrong",
        "built[reported-cpu-native]": "pass",
    }
    assert f"left out: 1 file with no @case: {folder}/case_study.py\n" in first.out
    again = shlex.split(re.search(r"again +torchrepro (.*)", first.out)[1])
    assert project.cli(*again).status == 1
    assert Project(project.path / folder).cli("run", "case_mine.py", *QUICK).status == 1


def test_a_locks_folder_that_cannot_be_written_is_said_before_anything_runs(project):
    locks = project.path / "locks"
    locks.mkdir(0o500)
    env = {"TORCHREPRO_LOCKS": "/proc" if os.getuid() == 0 else locks}  # root ignores the mode.
    result = project.cli("run", "maml_second_order", env=env)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert "Set TORCHREPRO_LOCKS" in result.err


def test_a_lock_that_fails_midway_makes_its_cell_inconclusive(project):
    (project.path / "locks/ledger").mkdir(parents=True)
    project.case(step_case("pass"))
    result = project.cli("run", ".", *QUICK, env={"TORCHREPRO_LOCKS": "locks"})
    assert (result.status, "Traceback" in result.text) == (125, False)
    assert "ledger: cannot be locked" in project.runs()[0].cells[0].message


def test_a_bundled_case_runs_by_name_from_anywhere(project):
    assert project.cli("run", "maml_second_order[tiny-cpu-onednn]").status == 0
    assert project.runs()[0].cells[0].file == "forum/case_maml_second_order.py"


def test_results_name_no_person_machine_path_or_secret_and_the_terminal_gets_text(project):
    body = """
    import socket, warnings
    words = [__file__, socket.gethostname(), "https://me:hunter2@example.org/x", "\\x1b[2J"]
    warnings.warn(" ".join(words))
    print(*words)
    raise RuntimeError(" ".join([*words, os.path.expanduser("~/notes"), "s3cr3t-value"]))
    """
    project.case(step_case(body))
    result = project.cli("run", ".", *QUICK, env={"MY_TOKEN": "s3cr3t-value"})
    stored = next(project.path.glob("results/*")).read_text()
    assert "case_mine.py" in project.runs()[0].cells[0].warnings[0]
    for private in (str(project.path), "hunter2", "s3cr3t-value", f"/{getpass.getuser()}/"):
        assert private not in stored
    assert f" {socket.gethostname()} " not in stored or socket.gethostname() == "localhost"
    assert "\x1b[2J" not in result.out


@pytest.mark.parametrize(
    ("source", "outcome"),
    [
        ("import torch\nassert not torch.backends.mkldnn.enabled\nraise SystemExit(0)", "pass"),
        ("import torch\ntorch.ones(1).cuda()", "skip"),
        ("import sys\nif __name__ == '__main__': sys.exit(3)", "error"),
        ("# Only a comment.", "inconclusive"),
        pytest.param("assert 1 == 2", "wrong", marks=pytest.mark.long),
        pytest.param("import os\nos.abort()", "crash", marks=pytest.mark.long),
        pytest.param("import os\nos._exit(0)", "pass", marks=pytest.mark.long),
        pytest.param("import not_installed", "inconclusive", marks=pytest.mark.long),
        pytest.param("def (", "inconclusive", marks=pytest.mark.long),
    ],
)
def test_a_plain_script_is_a_case(project, source, outcome):
    project.write("bug.py", source)
    project.cli("run", "bug.py", *QUICK)
    assert project.outcomes() == {"bug[reported-cpu-native]": outcome}
    if outcome == "pass":
        assert project.runs()[0].cells[0].checked is ("assert" in source)


def test_list_filters_and_names_a_broken_file(project):
    project.case(step_case("pass", "a", "family='conv'") + step_case("pass", "b", "memory=9"))
    assert [
        c["name"] for c in json.loads(project.cli("list", ".", "--on-request", "--json").out)
    ] == ["b"]
    project.case("def (", "case_broken.py")
    result = project.cli("list", ".", "--family", "conv")
    assert (result.status, result.out.splitlines()[-1]) == (2, "1 case")
    assert "case_broken.py does not load" in result.err


def test_doctor_shows_the_stack_and_explains_an_error(project):
    result = project.cli("doctor", "--json")
    assert (result.status, json.loads(result.out)["stack"]["torch"]) == (0, torch.__version__)
    error = "RuntimeError: cuDNN error: CUDNN_STATUS_NOT_SUPPORTED. This error may appear if"
    explained = project.cli("doctor", "--explain", error).out
    assert re.search(r"batchnorm_long_view\n +trigger .+\n +way round .+", explained)
    assert "No bundled case" in project.cli("doctor", "--explain", "zebra crossing").out


def test_doctor_finds_a_torchvision_that_does_not_import(project):
    project.write("shadow/torchvision.py", "raise RuntimeError('built for another torch')")
    result = project.cli(
        "doctor",
        env={"PYTHONPATH": f"{project.path}/shadow:{ROOT}/harness", "TORCHREPRO_SESSION": None},
    )
    assert result.status == 125
    assert "built for another torch" in result.out


def test_no_verb_imports_torch():
    code = """if True:
        import importlib, sys
        from torchrepro.cli import VERBS
        for verb in VERBS: importlib.import_module("torchrepro.cli." + verb)
        print("torch" in sys.modules)
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
