"""Packages laid beside a real interpreter, by the real uv from a local wheelhouse."""

import os
import subprocess
from pathlib import Path

import pytest

from torchrepro.model.environments import Environment
from torchrepro.model.errors import StackError, UserError
from torchrepro.services import environments
from torchrepro.services.interpreter import Interpreter
from wheel_support import wheel


@pytest.fixture
def beside(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHREPRO_CACHE", str(tmp_path / "the cache"))
    house = tmp_path / "the wheels"
    wheel(house, "torch", "99.0", {"torch/__init__.py": ""})
    wheel(house, "small", "1.0", {"small.py": ""})
    wheel(house, "layers", "1.0", {"layers.py": "import small; V = 1"}, ["torch", "small"])
    wheel(house, "layers", "2.0", {"layers.py": "V = 2"}, ["torch>=99"])
    source = Environment("here", wheelhouse=str(house))
    return lambda *words: environments.with_packages(
        Interpreter(), source, list(map(environments.requirement, words)), print
    )


def printed(interpreter, code):
    command = [interpreter.python, "-c", code]
    return subprocess.check_output(command, env=interpreter.environment(), text=True).strip()


def test_the_newest_release_that_fits_this_torch_is_laid_beside_it_once(beside, capsys):
    first = beside("layers")
    assert printed(first, "import layers; print(layers.V)") == "1"
    folder = Path(first.env["PYTHONPATH"].split(os.pathsep)[0])
    assert sorted(each.name for each in folder.glob("*-info")) == [
        "layers-1.0.dist-info",
        "small-1.0.dist-info",
    ]
    assert (beside("layers"), capsys.readouterr().out.count("installing")) == (first, 1)


def test_a_package_that_needs_another_torch_is_refused(beside):
    with pytest.raises(StackError, match="installing layers>=2 failed"):
        beside("layers>=2")


def test_what_the_interpreter_has_is_not_installed(beside):
    assert beside("pytest>=8") == Interpreter()


def test_a_wheel_that_is_built_again_is_installed_again(beside, tmp_path):
    for value in "12":
        wheel(tmp_path / "my dist", "mine", "1.0", {"mine.py": f"V = {value}"})
        interpreter = beside(str(tmp_path / "my dist/mine-1.0-py3-none-any.whl"))
        assert printed(interpreter, "import mine; print(mine.V)") == value


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("Torch==2.4", "stack under test"),
        ("nvidia_cudnn_cu12", "stack under test"),
        ("--index-url=x", "no requirement"),
        ("einops,timm", "no requirement"),
        ("", "no requirement"),
        ("requirements.txt", "one package each time"),
        (".", "one package each time"),
        ("gone-1.0-py3-none-any.whl", "no such file"),
        ("gone @ file:///no/gone-1.0-py3-none-any.whl", "no such file"),
    ],
)
def test_a_bad_requirement(word, message):
    with pytest.raises(UserError, match=message):
        environments.requirement(word)


def test_a_requirements_file_gives_all_but_the_stack(tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "more/base.txt").write_text("Torch==2.4\nnvidia-cublas-cu12\n-r last.txt\n")
    (tmp_path / "more/last.txt").write_text("six ; python_version > '3'")
    lines = [
        "# pins",
        "-r more/base.txt",
        "torchvision==0.19  # models",
        "timm==1 \\",
        " --hash=a:b",
    ]
    (tmp_path / "all.txt").write_text("\r\n".join(lines), "utf-8-sig")
    found = environments.requirements_in(str(tmp_path / "all.txt"))
    assert found == ['six; python_version > "3"', "torchvision", "timm==1"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-r all.txt", "all.txt: includes itself"),
        ("-r gone.txt", "gone.txt: cannot be read"),
        ("--index-url=https://example.org", "all.txt:2: --index-url is not followed"),
        ("two words", "all.txt:2: two words: is no requirement"),
    ],
)
def test_a_bad_requirements_file(tmp_path, line, message):
    (tmp_path / "all.txt").write_text(f"six\n{line}\n")
    with pytest.raises(UserError, match=message):
        environments.requirements_in(str(tmp_path / "all.txt"))
