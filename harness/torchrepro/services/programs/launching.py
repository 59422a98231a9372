"""Starting a user's command so that each `python` in it is the stack under test."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torchrepro.model.errors import StackError
from torchrepro.model.programs.commands import Command, Form
from torchrepro.services.interpreter import Interpreter
from torchrepro.services.programs import workspaces
from torchrepro.shared.folder_view import FolderView

STARTUP = Path(__file__).parents[2] / "worker" / "startup"
_PYTHON_SCRIPT = re.compile(rb"#!(.*python|/bin/sh\n'''exec')")  # pip writes either.
_STAND_IN = """\
#!/bin/sh
own={own}: needed={needed}
# The interpreter may be a script that looks for `python` itself.
PATH=${{PATH%%"$own"*}}${{PATH#*"$own"}}
# A launcher may have set a PYTHONPATH of its own.
case :$PYTHONPATH: in
*:{startup}:*) ;;
*) export PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}$needed"; PYTHONPATH={startup}:$PYTHONPATH ;;
esac
exec {program} "$@"
"""


def start(
    interpreter: Interpreter,
    command: Command,
    variables: Mapping[str, str],
    folder: Path,
    *,
    python_words: Sequence[str] = (),
    view: FolderView | None = None,
    **how: Any,
) -> subprocess.Popen[bytes]:
    """`python_words` take the place of the command's own, if the interpreter itself runs it."""
    is_launcher = command.form is Form.PROGRAM
    words = command.words if is_launcher else (interpreter.python, *(python_words or command.words))
    variables = _activated(Path(interpreter.python), variables)
    if programs := dict(_programs(interpreter, variables, is_launcher=is_launcher)):
        _write_stand_ins(folder / "bin", programs, interpreter.env.get("PYTHONPATH"))
        variables["PATH"] = leading(folder / "bin", variables.get("PATH"))
    if view:
        variables["PWD"], how["preexec_fn"] = view.cwd, view.enter
    try:
        return subprocess.Popen(words, env=variables, **how)
    except OSError as error:
        where = "" if os.sep in words[0] else f" with {interpreter.python}"
        raise StackError(f"{words[0]}: cannot be run{where}: {error.strerror}") from None


def prefix(interpreter: Interpreter) -> str:
    """Its `sys.prefix`, by which its processes are told from those of other interpreters."""
    words = [interpreter.python, "-c", "import os, sys; print(os.path.realpath(sys.prefix))"]
    said = subprocess.run(
        words, env=interpreter.environment(), stdin=subprocess.DEVNULL, capture_output=True
    )
    return os.fsdecode(said.stdout).rstrip("\n").rpartition("\n")[2]


def leading(folder: Path, search_path: str | None) -> str:
    return os.pathsep.join(filter(None, [str(folder), search_path]))


def _activated(python: Path, given: Mapping[str, str]) -> dict[str, str]:
    """The variables as activating its environment would leave them."""
    variables = {k: v for k, v in given.items() if k not in ("PYTHON_EXEC", "VIRTUAL_ENV")}
    if workspaces.is_environment(top := python.parent.parent):
        variables["VIRTUAL_ENV" if (top / "pyvenv.cfg").exists() else "CONDA_PREFIX"] = str(top)
        variables["PATH"] = leading(python.parent, variables.get("PATH"))
    return variables


def _programs(
    interpreter: Interpreter, variables: Mapping[str, str], *, is_launcher: bool
) -> Iterator[tuple[str, Path]]:
    """The commands that need a stand-in on the PATH, each with the stack's own program."""
    python = Path(interpreter.python)
    # Packages that were laid beside the interpreter have their scripts among them.
    added = filter(None, interpreter.env.get("PYTHONPATH", "").split(os.pathsep)[:1])
    for scripts in (python.parent, *(Path(each, "bin") for each in added)) if is_launcher else ():
        yield from ((each.name, each) for each in scripts.glob("*") if _is_python_script(each))
    for name in ("python", "python3"):
        found = Path(shutil.which(name, path=variables.get("PATH")) or os.devnull)
        if is_launcher or found.parent != python.parent or found.resolve() != python.resolve():
            yield name, python


def _is_python_script(path: Path) -> bool:
    with contextlib.suppress(OSError):
        if path.is_file() and os.access(path, os.X_OK):
            with path.open("rb") as file:
                return bool(_PYTHON_SCRIPT.match(file.read(256)))
    return False


def _write_stand_ins(own: Path, programs: Mapping[str, Path], needed: str | None) -> None:
    own.mkdir()
    for name, program in programs.items():
        paths = {"own": own, "needed": needed or STARTUP, "startup": STARTUP, "program": program}
        text = _STAND_IN.format(**{k: shlex.quote(str(v)) for k, v in paths.items()})
        (own / name).write_bytes(os.fsencode(text))
        (own / name).chmod(0o700)
