"""Any command can be checked, and `python` in it is the stack under test."""

import json
import os
import signal
import subprocess
import sys

import pytest

from support import Project, is_gone, wait_for
from torchrepro.model.errors import StackError
from torchrepro.model.programs import commands
from torchrepro.services.interpreter import Interpreter
from torchrepro.services.programs import watching
from torchrepro.shared.logs.watch_log import Settings
from wheel_support import wheel

SAYS = (
    "import os, sys; print(sys.prefix, 'torchrepro' in sys.modules, os.environ.get('PYTHON_EXEC'))"
)
FAULT = """
import torch
x, weight = torch.randn(8, 3, requires_grad=True), torch.randn(6)[::2]
y = torch.nn.functional.batch_norm(x, None, None, weight, training=True)
(y * torch.randn(8, 3)).sum().backward()
"""


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """An environment with no torch, and one console script."""
    folder = tmp_path_factory.mktemp("a stack")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    script = f"#!/bin/sh\n'''exec' '{folder}/bin/python' \"$0\" \"$@\"\n' '''\n{SAYS}"
    Project(folder).write("bin/launch", script).chmod(0o755)
    return folder


@pytest.fixture
def watched(stack, tmp_path, monkeypatch):
    """Runs a command, and gives its output and its ending."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "says.py").write_text(SAYS)

    def run(*words, python=None):
        interpreter, command = Interpreter.named(str(python or stack)), commands.parse(words)
        with watching.scratch_folder() as folder, open("out", "w") as out:
            _, ending = watching.run(
                interpreter, command, Settings(root=os.getcwd()), folder, stdout=out
            )
        return (tmp_path / "out").read_text().strip(), ending

    return run


@pytest.mark.parametrize(
    "words",
    [
        ["launch"],
        ["sh", "-c", "python3 says.py"],
        ["sh", "-c", "export PYTHONPATH=.; python says.py"],
        ["sh", "-c", "PYTHONPATH=. launch"],
        ["-c", "import os; os.system('python says.py')"],
        ["uv", "run", "--offline", "--no-project", "says.py"],
    ],
)
def test_each_python_is_the_stacks_and_is_watched(watched, stack, monkeypatch, words):
    if words[0] == "uv":
        words = [pytest.importorskip("uv").find_uv_bin(), *words[1:]]
    monkeypatch.setenv("PYTHON_EXEC", sys.executable)
    monkeypatch.setenv("VIRTUAL_ENV", sys.prefix)
    assert watched(*words)[0] == f"{stack} True None"


def test_an_interpreter_may_be_a_script_that_looks_for_python(watched, tmp_path):
    script = Project(tmp_path).write("mine", '#!/bin/sh\nMINE=yes exec python3 "$@"')
    script.chmod(0o755)
    line = "python -c 'import os; print(os.environ[\"MINE\"])'"
    assert watched("sh", "-c", line, python=script)[0] == "yes"


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("raise KeyError(7)", "raised at <string>:1: KeyError: 7"),
        ("import os; os.abort()", "was killed by SIGABRT"),
    ],
)
def test_a_shell_does_not_hide_how_its_python_ended(watched, code, words):
    _, ending = watched("sh", "-c", f"python says.py; python -c '{code}' || exit")
    assert ending.words == words


def test_a_missing_program_is_named(watched):
    with pytest.raises(StackError, match="no-such-launcher: cannot be run with"):
        watched("no-such-launcher", "says.py")


def test_a_signal_reaches_the_python_under_a_shell(tmp_path):
    project, pid = Project(tmp_path), tmp_path / "pid"
    project.write(
        "a.py", "import os, time\nopen('pid', 'w').write(str(os.getpid()))\ntime.sleep(600)"
    )
    process = project.start("torchrepro", "check", "--", "sh", "-c", "python a.py; true")
    wait_for(lambda: pid.exists() and pid.read_text())
    process.send_signal(signal.SIGTERM)
    assert (project.finish(process).status, is_gone(int(pid.read_text()))) == (130, True)


@pytest.mark.long
def test_a_python_that_a_shell_hides_from_the_watch_is_a_gap(project):
    project.write("a.py", "import torch\ntorch.ones(2).exp()")
    line = f"python a.py; PYTHONPATH=. {sys.executable} a.py; true"
    result = project.cli("check", "--json", "--", "sh", "-c", line)
    (row,) = json.loads(result.out)["coverage"]["unchecked"]
    assert (result.status, row["operator"], row["why"]) == (125, "a.py", "unwatched_process")


@pytest.mark.long
def test_a_package_is_laid_beside_the_stack_and_an_answer_holds_no_secret(project):
    wheel(project.path, "scales", "1.0", {"scales.py": "SCALE = 2"})
    project.write("needs.txt", "torch==1.0\nscales-1.0-py3-none-any.whl\n")
    leak = "raise OSError(os.environ['API_KEY'], sys.argv, os.path.expanduser('~/a/b.pt'))"
    project.write("train.py", f"import os, scales, sys{FAULT}{leak}")
    words = ["--with-requirements", "needs.txt", "--", "train.py", "--token", "from-a-flag"]
    env = {"API_KEY": "from-a-variable", "HOME": os.path.join(project.path, "ada")}
    for form in ("--json", "--markdown"):
        result = project.cli("check", form, *words, env=env)
        posted = result.out + next(project.path.glob("findings/*.py")).read_text()
        assert (result.status, "OSError" in posted) == (1, True)
        assert "from-a-" not in posted and "/ada" not in posted
