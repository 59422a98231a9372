"""The harness as users get it: a bare checkout, a wheel, a git URL, an old interpreter."""

import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch

from support import ROOT, Project

CELL = "maml_second_order[tiny-cpu-onednn]"


def test_a_checkout_runs_without_being_installed(project):
    plugins = ["-p", "xdist.plugin", "-p", "pytest_benchmark.plugin", "-p", "no:cacheprovider"]
    result = Project(ROOT).pytest(
        *plugins,
        "-n1",
        f"cases/forum/case_maml_second_order.py::{CELL}",
        f"--repro-results={project.path / 'results'}",
        env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": None, "PYTHONPATH": None},
    )
    assert (result.status, project.outcomes()) == (0, {CELL: "pass"})


@pytest.mark.long
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_bundled_cases(project, monkeypatch, source):
    monkeypatch.delenv("PYTHONPATH")
    monkeypatch.delenv("TORCHREPRO_SESSION")
    wanted = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.check_call([sys.executable, "-m", "build", "-o", project.path, ROOT])
        (wanted,) = project.path.glob("*.whl")
    venv.create(project.path / "venv", with_pip=True)
    subprocess.check_call([project.path / "venv/bin/pip", "install", "-q", wanted])
    (packages,) = project.path.glob("venv/lib/*/site-packages")
    assert not (packages / "torch").exists()
    (packages / "users-torch.pth").write_text(str(Path(torch.__file__).parent.parent))
    for words in (["run", "-k", "tiny and maml", "-n", "2"], ["env", "build", "current"]):
        subprocess.check_call([project.path / "venv/bin/torchrepro", *words], cwd=project.path)
    assert project.outcomes()[CELL] == "pass"


@pytest.mark.long
def test_torch_1_13_on_python_3_9_with_no_pytest(project):
    project.write("old.toml", 'source = "conda"\ntorch = "1.13.1"\npython = "3.9"')
    assert project.cli("run", "maml_second_order", "--env", "old.toml").status == 0
    assert project.runs()[0].header.stack.torch == "1.13.1"
