"""Environments, built by the real uv from a local wheelhouse, and the cache that keeps them."""

import os
import re
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

from support import ROOT, SAMPLES, step_case
from torchrepro.model.environments import Environment, Source
from torchrepro.model.errors import StackError, UserError
from torchrepro.services import cache, environments
from torchrepro.services.environments import lookup, wheels
from torchrepro.services.execution.runner import Runner
from torchrepro.services.interpreter import Interpreter
from wheel_support import PACKAGES, wheel

CUDNN = PACKAGES / "nvidia/cudnn/lib"
RELEASE = torch.__version__.partition("+")[0]
needs_cudnn = pytest.mark.skipif(not CUDNN.is_dir(), reason="this torch has no cuDNN wheel")


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHREPRO_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def wheelhouse(tmp_path):
    """Small wheels that lead to the installed torch, whatever version they claim."""
    for version in ("2.3.0", "2.3.1", RELEASE):
        wheel(tmp_path / "wheels", "torch", version, {"torch.pth": str(PACKAGES)})
    wheel(tmp_path / "wheels", "numpy", "2.0", {})
    return str(tmp_path / "wheels")


def test_an_environment_is_built_once_run_listed_and_pruned(project, wheelhouse):
    project.write("environments/mine.toml", 'torch = "latest"\nwheelhouse = "../wheels"')
    project.case(step_case("assert 'builds' in sys.prefix"))
    result = project.cli("run", "case_mine.py", "--env", "mine", "--mode", "cpu-native")
    assert (result.status, result.err.count("building")) == (0, 1)
    assert project.runs()[0].header.environment == "mine"
    shutil.rmtree(wheelhouse)
    assert re.search(rf"torch {RELEASE} \(wheel\) +[\d.]+ .iB", project.cli("env", "list").out)
    stranger = project.write("cache/builds/stranger/data", "not ours")
    assert "Nothing" in project.cli("env", "prune", "--unused-for", "1").out
    environments.prepare(lookup.read(project.path / "environments/mine.toml"))
    assert "it is in use" in project.cli("env", "prune").out
    cache._in_use.popitem()[1].close()
    assert "removed torch" in project.cli("env", "prune").out
    assert (list(cache.entries()), stranger.exists()) == ([], True)


def test_a_build_that_loads_another_torch_is_refused_and_leaves_nothing(wheelhouse):
    with pytest.raises(StackError, match=r"torch 2\.3\.1 was asked for, but .* loads"):
        environments.prepare(Environment("x", torch="2.3", wheelhouse=wheelhouse))
    assert list(cache.entries()) == []


def test_a_wheel_replaced_under_the_same_name_is_the_one_installed(wheelhouse):
    def prepared():
        python = environments.prepare(Environment("x", torch=RELEASE, wheelhouse=wheelhouse)).python
        return next(Path(python).parents[1].glob("lib/*/site-packages/build.txt")).read_text()

    for build in ("first", "second", "first"):
        wheel(Path(wheelhouse), "torch", RELEASE, {"torch.pth": str(PACKAGES), "build.txt": build})
        assert prepared() == build
    shutil.rmtree(wheelhouse)
    assert (prepared(), len(list(cache.entries()))) == ("first", 2)


@pytest.mark.parametrize("has_own_settings", [False, True])
def test_a_projects_pins_do_not_choose_the_torch(
    wheelhouse, tmp_path, monkeypatch, has_own_settings
):
    environment = Environment("x", wheelhouse=wheelhouse)
    override = 'override-dependencies = ["torch==2.3.0"]'
    (tmp_path / "pyproject.toml").write_text(f"[tool.uv]\n{override}")
    (tmp_path / "pins.txt").write_text("torch==2.3.0")
    (tmp_path / "config/uv").mkdir(parents=True)
    if has_own_settings:
        (tmp_path / "config/uv/uv.toml").write_text("offline = true")
    monkeypatch.chdir(tmp_path / "config")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("UV_OVERRIDE", str(tmp_path / "pins.txt"))
    assert wheels.newest(environment, "torch", "latest", print) == RELEASE
    Path("uv.toml").write_text(override)
    with pytest.raises(UserError, match="remove the override"):
        wheels.newest(environment, "torch", RELEASE, print)


def test_a_damaged_wheel_is_named(wheelhouse):
    (damaged,) = Path(wheelhouse).glob(f"torch-{RELEASE}-*")
    damaged.write_text("cut short")
    with pytest.raises(UserError, match=f"{damaged.name}: cannot be read as a wheel"):
        wheels.contents(wheelhouse, "torch", RELEASE)


def test_a_version_that_does_not_exist_lists_the_nearest(wheelhouse):
    with pytest.raises(UserError, match=r"the nearest are 2\.3\.0, 2\.3\.1"):
        environments.prepare(Environment("x", torch="2.4", wheelhouse=wheelhouse))


def test_no_network_and_no_micromamba_are_said_plainly(monkeypatch):
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_NO_CACHE", "1")
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    monkeypatch.setenv("UV_EXTRA_INDEX_URL", "")
    with pytest.raises(StackError, match="cannot be reached"):
        environments.prepare(Environment("x", torch="2.5"))
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("MAMBA_EXE", raising=False)
    with pytest.raises(StackError, match="Install it with"):
        environments.prepare(Environment("x", torch="2.5", source=Source.CONDA))


@needs_cudnn
def test_an_overlay_is_verified_by_the_files_really_loaded(tmp_path):
    (tmp_path / "other cudnn").mkdir()
    for library in CUDNN.iterdir():
        copy = library.name == "libcudnn.so.9"
        (shutil.copy if copy else os.symlink)(library, tmp_path / "other cudnn" / library.name)
    overlaid = environments.prepare(Environment("x", cudnn_folder=str(tmp_path / "other cudnn")))
    assert [entry.ready for entry in cache.entries()] == [True]
    # The search path alone silently keeps torch's own library.
    weak = {name: value for name, value in overlaid.env.items() if name != "LD_PRELOAD"}
    with (
        Runner(Interpreter(env=weak, cudnn_folder=overlaid.cudnn_folder)) as runner,
        pytest.raises(StackError, match="did not take: torch loads"),
    ):
        assert runner.stack


@needs_cudnn
def test_an_overlay_of_another_version_than_asked_is_refused(runner):
    asked = Interpreter(cudnn="8.0.1", cudnn_folder=str(CUDNN))
    with pytest.raises(StackError, match=r"8\.0\.1 was asked for"):
        asked.verify(runner.stack, runner.machine.cudnn_files)


def test_two_builds_at_once_build_once():
    built = []

    def build(folder):
        built.append(folder)
        time.sleep(0.2)

    both = [threading.Thread(target=cache.obtain, args=("x", {}, build, 0, print)) for _ in "ab"]
    for action in ("start", "join"):
        for thread in both:
            getattr(thread, action)()
    assert len(built) == 1


def test_a_killed_build_is_never_used_and_a_full_disk_is_said_first():
    code = """if True:
        import os
        from torchrepro.services import cache
        cache.obtain("x", {}, lambda at: ((at / "half").touch(), os._exit(9)), 0, print)
    """
    assert subprocess.run([sys.executable, "-c", code]).returncode == 9
    assert [entry.ready for entry in cache.entries()] == [False]
    with pytest.raises(StackError, match=r"needs about .* free"):
        cache.obtain("x", {}, print, 1e9, print)
    folder = cache.obtain("x", {}, lambda at: (at / "whole").touch(), 0, print)
    assert ((folder / "half").exists(), (folder / "whole").exists()) == (False, True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('troch = "2.5"', "did you mean 'torch'"),
        ("torch = 2.10", "in quotes"),
        ('torch = "newest"', "is no version"),
        ('torch = "2.5"\nsource = "condo"', "did you mean 'conda'"),
        ('torch = "2.5"\ninterpreter = "python"', "not both"),
        ('torch = "2.5"\npackages = ["--index-url=x"]', "no package's name"),
        ('packages = ["torchvision"]', "torch is needed"),
        ('[ladder]\ntorch = ["2.10", "2.9"]', "oldest first"),
        ("format = 2", "newer"),
        ("", "sets nothing"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, message):
    (tmp_path / "mine.toml").write_text(content)
    with pytest.raises(UserError, match=f"mine.toml: .*{message}"):
        environments.find(str(tmp_path / "mine.toml"))


def test_the_format_1_samples_open_also_as_saved_on_windows(tmp_path):
    sample = SAMPLES / "environment-1.toml"
    (tmp_path / sample.name).write_text(sample.read_text(), "utf-8-sig", newline="\r\n")
    environment = environments.find(str(sample))
    assert environments.find(str(tmp_path / sample.name)) == environment
    assert (environment.torch, environment.packages) == ("2.13.0", ("torchvision",))
    rung = environments.find_ladder(str(SAMPLES / "ladder-1.toml"))[1]
    assert (rung.torch, rung.source) == ("2.0.0", Source.CONDA)


def test_the_shipped_files_open_and_tox_names_only_those():
    assert all(environments.find(name).description for name in environments.listed())
    assert all(len(environments.find_ladder(name)) > 5 for name in environments.listed("ladders"))
    pins = re.findall(r"--repro-env=(\S+)", (ROOT / "tox.ini").read_text())
    assert pins and set(pins) <= environments.listed().keys()
