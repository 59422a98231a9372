"""Runs that find the user's folder as it is, and leave it so."""

import ctypes
import os
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import pytest

from torchrepro.model.errors import StackError
from torchrepro.model.programs import commands
from torchrepro.services.programs.shared_input import SharedInput
from torchrepro.services.programs.workspaces import Workspace

NOBODY = 65534
DAMAGE = """
cat best.pt runs/log old/a; echo worse > best.pt; echo more >> runs/log; echo new > "$PWD/made"
rm -r old; mkdir old; ls old; cat best.pt
"""


@pytest.fixture
def top(monkeypatch):
    """Unlike pytest's own folders, any user can reach it."""
    with tempfile.TemporaryDirectory() as name:
        for file in ("work, a:b/best.pt", "work, a:b/runs/log", "work, a:b/old/a", "far/last.pt"):
            Path(name, file).parent.mkdir(parents=True, exist_ok=True)
            Path(name, file).write_text(f"{Path(file).name}\n")
        monkeypatch.chdir(Path(name, "work, a:b"))
        yield Path(name)


def contents(top):
    return {each: each.is_file() and each.read_text() for each in top.rglob("*")}


def said(workspace, script, *shared):
    with workspace.fresh(*shared) as view:
        return (
            subprocess.check_output(["sh", "-ec", script], preexec_fn=view.enter).decode().split()
        )


def private(*words, **how):
    return Workspace.of(commands.parse(["sh", *words]), **how)


def in_a_fork(work):
    if not (pid := os.fork()):
        try:
            work()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0


def two_runs_do_no_damage(top, **how):
    before, workspace = contents(top), private(**how)
    for _ in range(2):
        assert said(workspace, DAMAGE) == ["best.pt", "log", "a", "worse"]
    assert contents(top) == before


@pytest.mark.parametrize("is_copied", [False, True])
def test_each_run_starts_from_the_same_files_and_changes_none(top, is_copied):
    two_runs_do_no_damage(top, is_copied=is_copied)


@pytest.mark.skipif(os.geteuid(), reason="the other tests run unprivileged then")
def test_an_unprivileged_user_has_the_same(top):
    def work():
        for each in (top, *top.rglob("*")):
            os.chown(each, NOBODY, NOBODY)
        os.setgid(NOBODY)
        os.setuid(NOBODY)
        ctypes.CDLL(None).prctl(4, 1)  # PR_SET_DUMPABLE, as after a login's exec.
        two_runs_do_no_damage(top)
        assert said(private(), "id -u") == [str(NOBODY)]

    in_a_fork(work)


@pytest.mark.parametrize("way", ["link to the folder", "link to the file", "named"])
def test_a_folder_that_is_linked_or_named_is_left_alone_too(top, way):
    Path("runs/far").symlink_to(top / ("far" if way == "link to the folder" else "far/last.pt"))
    if way == "named":
        Path("runs/far").unlink()
    workspace = private(*[f"--out={top}/far"] * (way == "named"))
    assert said(workspace, "echo worse > ../far/last.pt; cat ../far/last.pt") == ["worse"]
    assert (top / "far/last.pt").read_text() == "last.pt\n"


def test_what_another_job_writes_meanwhile_stays(top):
    with private().fresh() as view:
        script = "echo mine > best.pt; echo ready; read go; rm -r runs"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(["sh", "-c", script], preexec_fn=view.enter, **pipes) as run:
            assert run.stdout.readline() == b"ready\n"
            for name in ("best.pt", "runs/next"):
                Path(name).write_text("theirs")
            run.communicate(b"\n")
    assert [Path(name).read_text() for name in ("best.pt", "runs/next")] == ["theirs"] * 2


def test_the_temporary_folder_may_lie_within_the_working_folder(top, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(Path("runs").absolute()))
    said(private(), "echo kept > old/a; echo lost > best.pt", Path("old"))
    assert [Path(name).read_text() for name in ("old/a", "best.pt")] == ["kept\n", "best.pt\n"]


def test_a_data_set_is_neither_copied_nor_read(top):
    with open("data.bin", "wb") as file:
        file.truncate(1 << 40)
    assert said(private(), "stat -c %s data.bin") == [str(1 << 40)]


def test_a_folder_that_cannot_be_covered_is_refused(monkeypatch):
    monkeypatch.chdir("/proc/self")
    with pytest.raises(StackError, match=r"refuses a private mount on /proc/.*--copy-folder"):
        private()


@pytest.mark.parametrize("feed", ["printf '3\\n4\\n' |", "seq 3 inf |", "<lines"])
def test_every_run_gets_the_same_input(tmp_path, feed):
    (tmp_path / "lines").write_text("3\n4\n")
    (tmp_path / "runs.py").write_text(
        f"import pathlib, subprocess\nfrom {SharedInput.__module__} import SharedInput\n"
        "shared = SharedInput(pathlib.Path())\n"
        "for words in (['head', '-n1'], ['true'], ['head', '-n2']):\n"
        "    with shared.from_the_start() as stdin:\n"
        "        subprocess.run(words, stdin=stdin)\n"
    )
    out = subprocess.check_output(f"{feed} {sys.executable} runs.py", shell=True, cwd=tmp_path)
    assert out.split() == [b"3", b"3", b"4"]
