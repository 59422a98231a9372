"""Bisects of a user's own command. Each stack is this torch, with a variable for its place."""

import json
import shutil
import signal
import sys

import pytest

from support import ROOT, is_gone, wait_for
from torchrepro import cli
from wheel_support import wheel

HEAD = (
    "import os, sys, time, torch\n"
    "place = int(os.environ['PLACE'])\n"
    "outside = os.environ['OUTSIDE']\n"
    "open(outside + '/log', 'a').write(str(place))\n"
)


@pytest.fixture(autouse=True)
def outside(tmp_path_factory, monkeypatch):
    """A folder in which what a try writes does last."""
    monkeypatch.setenv("OUTSIDE", str(folder := tmp_path_factory.mktemp("outside")))
    return folder


def ladder(project, count, broken=()):
    words = []
    for place in range(count):
        body = "exit 1" if place in broken else f'PLACE={place} exec "{sys.executable}" "$@"'
        project.write(f"v{place}", f"#!/bin/sh\n{body}\n").chmod(0o755)
        words += ["--python", f"./v{place}"]
    return words


def bisected(project, source, count, *words, broken=()):
    project.write("train.py", HEAD + source)
    stacks = ladder(project, count, broken)
    result = project.cli("bisect", *stacks, "--json", *words, "--", "train.py")
    return result.status, json.loads(result.out)


def names(flip):
    return flip["kind"], flip["before"]["name"], flip["after"]["name"]


def runs(outside):
    return (outside / "log").read_text()


def test_a_test_with_a_package_and_a_helper_is_followed_in_three_runs(project, outside):
    wheel(project.path, "scales", "1.0", {"scales.py": "SCALE = 2"})
    model = "from scales import SCALE\ndef f(x): return x.view(-1 if place < 1 else 5) * SCALE"
    project.write("model.py", HEAD + model)
    tests = """
        import model, torch
        def test_always_fails(): assert model.place < 0
        def test_scale(): assert model.f(torch.ones(2)).sum() == 4
        def test_value(): assert model.place == 0
    """
    project.write("tests/test_model.py", tests)
    words = ["--with", "scales-1.0-py3-none-any.whl", "--json", "tests/test_model.py"]
    result = project.cli("bisect", *ladder(project, 2), *words)
    found = json.loads(result.out)
    assert (result.status, names(found), runs(outside)) == (0, ("break", "./v0", "./v1"), "101")
    assert found["variant"] == "tests/test_model.py::test_scale"
    assert found["also_changed"] == ["tests/test_model.py::test_value"]
    assert found["after"]["message"].startswith("RuntimeError: shape '[5]' is invalid")
    assert found["after"]["location"].startswith("model.py:6   def f(x)")
    released = (ROOT / "tests/surface/released/bisect_keys.txt").read_text().split()
    assert {key for key in released if key.isidentifier()} <= found.keys()


@pytest.mark.long
def test_it_steps_round_what_does_not_start_or_import(project):
    source = "if place in (2, 5): from torch import nothing\nassert place < 3, 'too late'"
    status, found = bisected(project, source, 6, broken=(0,))
    assert (status, names(found), found["untested"]) == (0, ("break", "./v1", "./v3"), ["./v2"])
    assert found["after"]["outcome"] == "wrong"


@pytest.mark.long
def test_an_end_that_does_not_import_is_not_blamed(project):
    project.write("train.py", HEAD + "if place == 2: from torch import nothing")
    for subject in (["--", "train.py"], ["train.py", "--mode", "cpu-native"]):
        result = project.cli("bisect", *ladder(project, 3), *subject)
        assert result.status == 125
        assert "the change may lie among them: `./v2`" in result.out


@pytest.mark.long
def test_a_plain_script_that_exits_shows_the_error_behind_it(project):
    source = "try:\n    torch.ones(2).view(2 + place)\nexcept Exception:\n    sys.exit(1)"
    project.write("train.py", HEAD + source)
    result = project.cli("bisect", *ladder(project, 2), "train.py", "--mode", "cpu-native")
    assert "at train.py:6   torch.ones" in result.out
    assert "RuntimeError: shape '[3]' is invalid" in result.out


@pytest.mark.long
def test_an_oldest_version_that_fails_in_its_own_way_hides_no_break(project):
    source = "if place == 0: torch.not_yet()\nif place > 2: os.abort()"
    _, found = bisected(project, source, 4)
    assert (names(found), found["after"]["signature"]) == (("break", "./v2", "./v3"), "SIGABRT")


@pytest.mark.long
def test_a_version_that_skips_the_test_is_not_taken_to_pass(project):
    source = "import pytest\ndef test_it():\n    if place == 0: pytest.skip()\n    assert False"
    project.write("test_it.py", HEAD + source)
    result = project.cli("bisect", *ladder(project, 3), "test_it.py::test_it")
    assert (result.status, "the two ends agree" in result.out) == (125, True)


@pytest.mark.long
@pytest.mark.parametrize(
    "source", ["open(outside + '/made', 'x')", "assert len(open(outside + '/log').read()) > 1"]
)
def test_what_an_earlier_run_left_elsewhere_is_not_blamed_on_a_version(project, source):
    status, found = bisected(project, f"{source}\n", 2)
    assert (status, any(each["confirmed"] for each in found["flips"])) == (125, False)


@pytest.mark.long
@pytest.mark.parametrize(
    "subject",
    [
        ["--", "train.py"],
        ["--copy-folder", "--", "train.py"],
        ["--", "sh", "-c", "PYTHONPATH=. python train.py"],
        ["train.py", "--mode", "cpu-native"],
    ],
)
def test_one_try_leaves_nothing_for_the_next(project, subject):
    source = "if not os.path.exists('cached.pt'): torch.save(place, 'cached.pt')\n"
    project.write("train.py", f"{HEAD}{source}assert torch.load('cached.pt') < 1")
    found = json.loads(project.cli("bisect", *ladder(project, 3), "--json", *subject).out)
    assert (names(found), found["confirmed"]) == (("break", "./v0", "./v1"), True)
    assert found["after"]["location"].startswith("train.py:6   assert")
    assert not (project.path / "cached.pt").exists()


@pytest.mark.long
def test_a_report_holds_no_token_and_no_home_folder(project):
    project.write("train.py", HEAD + "assert not place, sys.argv")
    words = ["--", "train.py", "--hub-token", "not-a-real-one", "--data", "/home/ada/notes"]
    result = project.cli("bisect", *ladder(project, 2), *words, env={"HOME": "/home/ada"})
    assert "train.py --hub-token <secret> --data ~/notes" in result.out
    assert "not-a-real-one" not in result.out and "/home/ada" not in result.out


@pytest.mark.long
def test_a_scan_a_hang_and_a_slowdown(project):
    _, found = bisected(project, "assert place != 1", 3, "--scan")
    assert list(map(names, found["flips"])) == [("break", "./v0", "./v1"), ("fix", "./v1", "./v2")]
    _, found = bisected(project, "time.sleep(600 * place)", 2, "--timeout", "15")
    assert found["after"]["outcome"] == "timeout"
    _, found = bisected(project, "time.sleep(15 * place)", 2, "--slower", "2", "--repeat", "1")
    assert names(found) == ("slowdown", "./v0", "./v1")


@pytest.mark.long
@pytest.mark.parametrize(("limit", "runs_of_newest"), [("1", 1), ("1 + 1", 3)])
def test_it_resumes_after_ctrl_c_unless_an_imported_file_has_changed(
    project, outside, limit, runs_of_newest
):
    waits = "if place == 1 and not os.path.exists('go'):\n"
    waits += "    open(outside + '/pid', 'w').write(str(os.getpid())); time.sleep(600)\n"
    project.write("train.py", f"{HEAD}{waits}import helper\nassert place < helper.LIMIT")
    project.write("helper.py", "LIMIT = 1")
    words = ["bisect", *ladder(project, 3), "--", "train.py"]
    process, pid = project.start("torchrepro", *words), outside / "pid"
    wait_for(lambda: pid.exists() and pid.read_text(), 300)
    process.send_signal(signal.SIGINT)
    assert (project.finish(process).status, is_gone(int(pid.read_text()))) == (130, True)
    project.write("go", "")
    project.write("helper.py", f"LIMIT = {limit}")
    assert f"breaks in `./v{eval(limit)}`" in project.cli(*words).out
    assert runs(outside).count("2") == runs_of_newest


def test_a_package_that_every_version_lacks_is_named(project):
    project.write("train.py", "import no_such_package")
    result = project.cli("bisect", *ladder(project, 2), "--", "train.py")
    assert (result.status, "by --with" in result.err) == (125, True)
    assert "train.py:1   import no_such_package" in result.err


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("micromamba"), reason="no micromamba")
def test_a_test_that_needs_einops_is_bisected_over_real_releases(project):
    shutil.copytree(ROOT / "examples/bisect", project.path, dirs_exist_ok=True)
    stacks = ["--env", "conda-2.4.1", "--env", "conda-2.5.1"]
    result = project.cli("bisect", *stacks, "--with", "einops", "test_attention.py")
    assert (result.status, "breaks in `torch 2.5.1`" in result.out) == (0, True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "say what to follow"),
        (["--"], "name what to run"),
        (["--", "gone.py"], "gone.py: no such file"),
        (["train.py", "--", "train.py"], "not both"),
        (["--mode", "cpu", "--", "pytest", "tests"], "go with a case"),
        (["--", "python", "-I", "train.py"], "leave it out"),
        (["--with", "torch==2.4", "--", "train.py"], "stack under test"),
        (["--", "maml_second_order"], "say what to search"),
    ],
)
def test_bad_usage(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    assert cli.main(["bisect", *words]) == 2
    assert message in capsys.readouterr().err
