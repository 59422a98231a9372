"""The nightly, with real torch and real child processes."""

import dataclasses
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys

import pytest

from dashboard_support import Results, both, failing
from support import ROOT, STACK, is_gone, step_case, wait_for
from torchrepro.cli import main
from torchrepro.features.nightly import baseline, job, plans, slurm, triage
from torchrepro.model.changes.nights import ChangedCell, JobReport, JobStatus, exit_status
from torchrepro.model.environments import Environment
from torchrepro.services.history import nights, store
from wheel_support import PACKAGES, wheel

QUICK = ("nightly", "mine", "--mode=cpu-native", "--no-timing", "--reruns=2")
AS_IT_IS = 'description = "this interpreter"'
BREAKS = "if os.path.exists('broken'): raise RuntimeError('planted')"
FAILS_ONCE = "if os.path.exists('once'): os.remove('once'); y = y + 1"
WAITS = "if os.path.exists('hold'): os.rename('hold', f'held-{os.getpid()}'); time.sleep(100)"


def reports(project):
    found = map(nights.read, (project.path / "results").glob(f"*{nights.SUFFIX}"))
    return sorted(found, key=lambda each: each.started)


def states(project):
    stacks = json.loads((project.path / "site/data/stacks.json").read_text())["stacks"]
    return {each["stack"]: each["state"] for each in stacks}


def test_four_nights(project):
    source = step_case(BREAKS, "real") + step_case(FAILS_ONCE, "unsteady")
    project.case(source, "mine/case_mine.py")
    assert project.cli(*QUICK).status == 0
    assert states(project) == {"current": "as expected"}

    (row,) = json.loads((project.path / "site/data/cells.json").read_text())["cells"][:1]
    assert project.cli(*shlex.split(row["command"])[1:], "--results=elsewhere").status == 0
    assert len(project.runs("elsewhere")[0].cells) == 1

    project.write("once", "")
    night = project.cli(*QUICK)
    assert night.status == 0 and "flaky: passed 2 of 2 reruns" in night.out
    assert states(project) == {"current": "flaky"}

    project.write("broken", "")
    night = project.cli(*QUICK)
    assert night.status == 1
    assert "real[reported-cpu-native]: RuntimeError: planted (passed none of 2 reruns)" in night.out
    assert "passed none of 2 reruns" in (project.path / "site/index.html").read_text().lower()

    night = project.cli(*QUICK)
    assert night.status == 0 and "nothing new broke, 1 still failing" in night.out
    assert states(project) == {"current": "failing"}


def test_environments_that_do_not_build_stop_no_other(project):
    project.case(step_case("pass"), "mine/case_mine.py")
    (project.path / "wheels").mkdir()
    project.write("environments/a-no-wheel.toml", 'torch = "2.5.1"\nwheelhouse = "../wheels"')
    project.write("environments/b-misspelt.toml", 'torhc = "2.5"')
    project.write("environments/c-no-python.toml", 'interpreter = "../absent/python"')
    project.write("environments/works.toml", AS_IT_IS)
    assert project.cli(*QUICK).status == 125
    assert states(project) == {"works": "as expected"} | dict.fromkeys(
        ["a-no-wheel", "b-misspelt", "c-no-python"], "did not build"
    )
    assert "did you mean 'torch'" in reports(project)[1].message
    assert str(project.path) not in str(reports(project))


def test_two_at_once_take_turns_and_report_a_failure_once(project):
    project.case(step_case(BREAKS), "mine/case_mine.py")
    project.write("broken", "")
    started = [project.start("torchrepro", *QUICK) for _ in range(2)]
    assert sorted(project.finish(each).status for each in started) == [0, 1]
    first, second = project.runs()
    assert first.finished < second.header.started
    assert [each.status for each in reports(project)] == [JobStatus.DONE] * 2


def test_a_terminated_nightly_keeps_its_cells_and_ends_its_children(project):
    project.case(step_case("y = y + 1", "first") + step_case(WAITS), "mine/case_mine.py")
    project.write("hold", "")
    nightly = project.start("torchrepro", *QUICK)
    (marker,) = wait_for(lambda: list(project.path.glob("held-*")))
    nightly.send_signal(signal.SIGTERM)
    assert project.finish(nightly).status == 130
    wait_for(lambda: is_gone(int(marker.name.partition("-")[2])))
    (report,) = reports(project)
    assert (report.status, [each.case for each in report.findings]) == (
        JobStatus.STOPPED,
        ["first"],
    )


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--env", "curent"], "did you mean 'current'"),
        (["--env", "absent.toml"], "absent.toml: cannot be read"),
        (["--mode", "gpu"], "unknown mode"),
        (["no_such_case"], "unknown case"),
        (["--gpu", "h100"], "go with --slurm"),
        (["--slurm"], "needs sbatch"),
        (["--slurm", "--sbatch", "time=1.5h"], "is no time limit"),
        (["--out", "taken"], "torchrepro did not write it"),
    ],
)
def test_bad_usage_is_refused_before_anything_runs(tmp_path, monkeypatch, capsys, words, said):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/index.html").touch()
    assert main(["nightly", *words]) == 2
    assert said in capsys.readouterr().err
    assert not list(tmp_path.glob("results/*.json*"))


def compared(results, run):
    blank = JobReport("id", "", "main", "here", JobStatus.DONE)
    return baseline.compared(blank, baseline.read(results.folder, run), run)


BY_HAND = {"report": None}
FLAKY = {"findings": (ChangedCell("conv", "reported", "cpu-native", None, 3, 1),)}


@pytest.mark.parametrize(
    ("earlier", "new"),
    [
        ([], 2),
        ([(both(), {})], 2),
        ([(failing(), {})], 0),
        ([(failing(), {}), (both("other"), {})], 0),
        ([(failing(), {}), (both(), {})], 2),
        ([(failing(signature="another"), {})], 2),
        ([(failing(), BY_HAND)], 2),
        ([(both(), {}), (failing(), BY_HAND)], 2),
        ([(failing(), {}), (both(), BY_HAND)], 0),
        ([(failing(), {"env": "other"})], 2),
        ([(failing(), {"cpu": "other"})], 2),
        ([(both(), {}), (failing(), {"finished": False})], 2),
        ([(both(), {}), (failing(), {"report": FLAKY})], 1),
        ([(both(), {}), (failing(), {"report": {"status": JobStatus.STARTED}})], 2),
    ],
)
def test_what_counts_as_new(tmp_path, earlier, new):
    results = Results(tmp_path)
    for cells, how in earlier:
        results.run(cells, **{"report": {}, **how})
    run = store.read_run(results.run(failing(), failing("old", known=True)))
    assert len(compared(results, run).findings) == new


@pytest.mark.parametrize(
    ("before", "cells", "doubt"),
    [
        ({}, both(outcome="skip"), "no cell ran"),
        ({}, both("other") + both(outcome="skip"), "2 cells no longer ran"),
        ({}, both("other") + both(outcome="inconclusive"), "2 cells could not be set up"),
        ({"report": {}}, both("other"), "2 cells no longer ran"),
        ({"stack": STACK}, both(), "it found no GPU"),
    ],
)
def test_a_night_that_shows_less_than_the_last_is_not_green(tmp_path, before, cells, doubt):
    results = Results(tmp_path)
    results.run(both(), **before)
    run = store.read_run(results.run(cells))
    found = compared(results, run).doubt
    assert found.startswith(doubt)
    assert exit_status([JobReport("id", "", "main", "here", JobStatus.DONE, doubt=found)]) == 125


def test_a_run_made_by_hand_neither_adds_to_the_suite_nor_hides_a_loss(tmp_path):
    results = Results(tmp_path)
    results.run(both(), both("other"), report={})
    results.run(both("heavy"), both(outcome="skip"))
    tonight = store.read_run(results.run(both("other"), both(outcome="skip"), report={}))
    assert compared(results, tonight).doubt.startswith("2 cells no longer ran")


@pytest.mark.parametrize(
    ("limit", "minutes"),
    [
        ("240", 240),
        ("90:30", 91),
        ("1:30:00", 90),
        ("1-12", 2160),
        ("1-0:30", 1470),
        ("2-00:00:01", 2881),
        ("UNLIMITED", 0),
    ],
)
def test_each_form_of_a_time_limit_becomes_whole_minutes(limit, minutes):
    assert slurm.whole_minutes(limit) == minutes


@pytest.mark.parametrize(
    ("parts", "overlay", "device", "spans"),
    [
        ({}, None, "cuda", {}),
        ({"torch": "2.9.1+cu128", "cudnn": "9.10.2"}, None, "cuda", {"torch": "2.9.1..2.11.0"}),
        ({"torch": "2.3.1.post100"}, None, "cpu", {"torch": "2.3.1..2.11.0"}),
        ({"torch": "2.12.0"}, None, "cpu", {"torch": "2.11.0..2.12.0"}),
        ({"cudnn": "9.9.0"}, "latest", "cuda", {"cudnn": "9.9.0..9.19.0"}),
        ({"cudnn": "9.9.0"}, "latest", "cpu", {}),
    ],
)
def test_what_is_bisected(parts, overlay, device, spans):
    old = dataclasses.replace(STACK, **parts)
    assert triage.moved(old, STACK, Environment("e", cudnn=overlay), device) == spans


def test_only_what_can_move_is_looked_up_again():
    wanted = ["latest", "2.5", "2.5.1"]
    assert [job.can_move(Environment("e", torch=each)) for each in wanted] == [True, True, False]


def test_each_gpu_type_is_a_place_with_its_own_request():
    cluster = slurm.Cluster(("h100", "any"), {"partition": "ci", "time": "30"})
    asked = [(cluster.place(each), cluster.options(each)["gres"]) for each in cluster.gpus]
    assert asked == [("Slurm h100 ci", "gpu:h100:1"), ("Slurm any ci", "gpu:1")]
    assert cluster.options(None)["time"] == "30" and "gres" not in cluster.options(None)
    assert "--require-cuda" in plans.NightPlan(ROOT, require_cuda=True).words()


def test_the_cron_example_runs(project):
    project.case(step_case(BREAKS), "mine/case_mine.py")
    command = [ROOT / "examples/cron/nightly.sh", project.path, *QUICK[1:]]
    variables = {**os.environ, "TORCHREPRO": shutil.which("torchrepro", path=sys.prefix + "/bin")}
    quiet = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert (quiet.returncode, quiet.stdout, quiet.stderr) == (0, "", "")
    project.write("broken", "")
    mail = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert mail.returncode == 1 and "RuntimeError: planted" in mail.stdout


RELABEL = """
import importlib.machinery, os, sys

class Finder:
    def find_spec(name, *_):
        if name == "torch.version":
            folder = os.path.join(os.path.dirname(__file__), "label")
            return importlib.machinery.PathFinder.find_spec(name, [folder])

sys.meta_path.insert(0, Finder)
"""


def release(wheels, version):
    """A small wheel that leads to the installed torch, and gives it another version."""
    label = (PACKAGES / "torch/version.py").read_text() + f"\n__version__ = {version!r}\n"
    files = {"relabel.py": RELABEL, "label/version.py": label}
    wheel(wheels, "torch", version, files | {"torch.pth": f"{PACKAGES}\nimport relabel\n"})


@pytest.mark.long
def test_latest_picks_up_new_releases_and_what_they_break_is_bisected(project):
    project.case(step_case("assert torch.__version__ < '9.2'"), "mine/case_mine.py")
    project.write("environments/team.toml", 'torch = "latest"\nwheelhouse = "../wheels"')
    wheel(wheels := project.path / "wheels", "numpy", "2.0", {})
    release(wheels, "9.0.0")
    assert project.cli(*QUICK).status == 0
    for minor in (1, 2, 3):
        release(wheels, f"9.{minor}.0")
    night = project.cli(*QUICK)
    assert night.status == 1 and "bisect: pass on torch 9.1.0, wrong on torch 9.2.0\n" in night.out
    assert [run.header.stack.torch for run in project.runs()] == ["9.0.0", "9.3.0"]


@pytest.mark.long
def test_a_failure_that_needs_the_real_data_is_bisected_on_it(project):
    body = "assert torch.__version__ < '9.1' or not make.data"
    project.case(step_case(body), "mine/case_mine.py")
    project.write("environments/team.toml", 'torch = "latest"\nwheelhouse = "../wheels"')
    wheel(wheels := project.path / "wheels", "numpy", "2.0", {})
    for version in ("9.0.0", "9.1.0"):
        release(wheels, version)
        night = project.cli(*QUICK, "--data", project.path)
    assert "bisect: pass on torch 9.0.0, wrong on torch 9.1.0\n" in night.out


CANCEL = """
"$@" --slurm --sbatch cpus-per-task=4 & nightly=$!
until ls held-* >/dev/null 2>&1 || ! kill -0 $nightly; do sleep 0.2; done
scancel $HOW --state=RUNNING --user=root
wait $nightly
"""


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("slurmd") or os.getuid(), reason="needs root and slurm-wlm")
# Slurm turns KILL into a polite cancel. USR1 ends the job with no chance to write its report.
@pytest.mark.parametrize(("how", "said"), [("", "interrupted"), ("--signal=USR1", "ended early")])
def test_through_slurm_with_one_job_cancelled_midway(project, tmp_path_factory, how, said):
    project.case(step_case("pass", "first") + step_case(WAITS), "mine/case_mine.py")
    project.write("hold", "")
    for name, content in (("a", AS_IT_IS), ("b", AS_IT_IS), ("c", 'torch = "nonsense"')):
        project.write(f"environments/{name}.toml", content)
    cluster = [ROOT / "tests/one_node_slurm.sh", tmp_path_factory.mktemp("slurm")]
    nightly = ["bash", "-c", CANCEL, "-", sys.executable, "-m", "torchrepro", *QUICK]
    variables = {k: v for k, v in os.environ.items() if k != "TORCHREPRO_SESSION"} | {"HOW": how}
    assert (
        subprocess.call([*cluster, *nightly], cwd=project.path, env=variables, timeout=600) == 125
    )
    assert states(project) == {"a": "incomplete", "b": "as expected", "c": "did not build"}
    assert [each.status.value for each in reports(project)] == ["stopped", "done", "unbuilt"]
    assert said in reports(project)[0].message
    assert [(len(run.cells), bool(run.finished)) for run in project.runs()] == [
        (1, False),
        (2, True),
    ]


@pytest.mark.gpu
def test_a_nightly_on_a_gpu_is_filed_under_it(project, runner):
    project.case(step_case("pass"), "mine/case_mine.py")
    assert project.cli("nightly", "mine", "--require-cuda").status == 0
    (stack,) = json.loads((project.path / "site/data/stacks.json").read_text())["stacks"]
    assert (stack["hardware"], stack["state"], stack["pass"]) == (
        runner.stack.gpu,
        "as expected",
        5,
    )
