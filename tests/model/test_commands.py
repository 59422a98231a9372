import shlex
import subprocess
import sys

import pytest

from torchrepro.model.errors import UserError
from torchrepro.model.programs import commands
from torchrepro.services.programs.commands import read


@pytest.mark.parametrize(
    ("typed", "words", "name"),
    [
        ("train.py --lr 1 -- -m", "train.py --lr 1 -- -m", "train.py"),
        ("'my dir/a b.py'", "'my dir/a b.py'", "a b.py"),
        ("-m pkg.train -c 1", "-m pkg.train -c 1", "-m pkg.train"),
        ("python bin/train", "bin/train", "train"),
        ("python3.11 -u -X dev -c pass a", "-u -X dev -c pass a", "-c"),
        (".venv/bin/python3.13t -uWerror -Bmpkg a", "-u -W error -B -m pkg a", "-m pkg"),
        ("python -- -odd.py", "./-odd.py", "-odd.py"),
        ("python.py", "python.py", "python.py"),
        ("pytest tests -m gpu", "-m pytest tests -m gpu", "pytest"),
        ("/opt/bin/py.test", "-m pytest", "pytest"),
        ("python -m pytest -q", "-m pytest -q", "pytest"),
        ("torchrun --standalone t.py", "-m torch.distributed.run --standalone t.py", "t.py"),
        ("bash -e jobs/run.sh a.py", "bash -e jobs/run.sh a.py", "run.sh"),
        ("accelerate launch --cpu t.py", "accelerate launch --cpu t.py", "t.py"),
        ("./train --lr 1", "./train --lr 1", "train"),
    ],
)
def test_a_command_becomes_words_for_any_interpreter(typed, words, name):
    command = commands.parse(shlex.split(typed))
    assert (shlex.join(command.words), command.name, str(command)) == (words, name, typed)


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("", "name what to run"),
        ("python", "names no script"),
        ("python -u -", "names no script"),
        ("-m", "needs a value"),
        ("python -i train.py", "-i: is not an option"),
        ("python --version", "--version: is not an option"),
        ("SEED=1 python train.py", "set variables before"),
        ("test_a.py::test_b", "write pytest before it"),
    ],
)
def test_anything_else_is_refused_with_its_cause(typed, cause):
    with pytest.raises(UserError, match=cause):
        commands.parse(shlex.split(typed))


def test_python_reads_the_words_as_it_reads_what_was_typed():
    code = "import sys; print(sys.argv, sys.flags, sys.warnoptions, sys._xoptions)"
    typed = ["-SOOWerror", "-X", "utf8", f"-Bc{code}", "-m", "--", "a"]
    outputs = {
        subprocess.check_output([sys.executable, *words])
        for words in (typed, commands.parse(["python", *typed]).words)
    }
    assert len(outputs) == 1


def test_only_the_first_double_dash_splits():
    assert commands.split(["-x", "--", "a.py", "--", "b"]) == (["-x"], ["a.py", "--", "b"])
    assert commands.split(["-x"]) == (["-x"], None)


def test_a_script_must_be_there(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    assert read(["torchrun", "--nproc-per-node", "2", "train.py", "out.py"]).script == "train.py"
    assert read(["torchrun", "-m", "pkg", "out.py"]).script is None
    for words, cause in [
        (["torchrun", "gone.py"], "gone.py: no such file"),
        (["python train.py"], "without quotes"),
        (["python train.py --lr 1"], "without quotes"),
        (["python", "."], "no __main__.py"),
        (["./gone.sh"], "gone.sh: no such file"),
    ]:
        with pytest.raises(UserError, match=cause):
            read(words)
