"""A user's COMMAND, as typed after `--`, turned into words for the interpreter under test."""

import itertools
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import PurePosixPath

from torchrepro.model.errors import UserError

FORMS = "script.py ..., -m module ..., or any command, such as pytest, torchrun or bash run.sh"

_PYTHON = re.compile(r"python(\d(\.\d+)?[a-z]?)?")
_VARIABLE = re.compile(r"[A-Za-z_]\w*=")
_MODULES = {
    "pytest": "pytest",
    "py.test": "pytest",
    "pytest-3": "pytest",
    "torchrun": "torch.distributed.run",
}
_SWITCHES = "bBdEIOPqRsSuvx"
_WITH_VALUE = "WXcm"


class Form(Enum):
    SCRIPT = "script"
    MODULE = "-m"
    CODE = "-c"
    PROGRAM = "program"
    """Any other command, which starts Python by itself."""


@dataclass(frozen=True)
class Command:
    form: Form
    target: str
    """The script's path, the module's name, the code, or the program."""
    arguments: tuple[str, ...] = ()
    python_options: tuple[str, ...] = ()
    """Such as `-u` or `-X dev`, each switch and each value a word of its own."""
    typed: tuple[str, ...] = ()

    @property
    def program_words(self) -> tuple[str, ...]:
        """What follows the interpreter's options: `train.py ...`, `-m name ...` or `-c code`."""
        flag = (self.form.value,) if self.form in (Form.MODULE, Form.CODE) else ()
        return (*flag, self.target, *self.arguments)

    @property
    def words(self) -> tuple[str, ...]:
        """All that follows the interpreter's path, or all of another program's command."""
        return (*self.python_options, *self.program_words)

    @property
    def python(self) -> str | None:
        """The interpreter that it was typed with, if that is a path."""
        first = PurePosixPath(self.typed[0] if self.typed else "")
        return (
            self.typed[0]
            if "/" in "".join(self.typed[:1]) and _PYTHON.fullmatch(first.name)
            else None
        )

    @property
    def is_pytest(self) -> bool:
        return self.form is Form.MODULE and self.target == "pytest"

    @property
    def is_torchrun(self) -> bool:
        launchers = ("torch.distributed.run", "torch.distributed.launch")
        return self.form is Form.MODULE and self.target in launchers

    @property
    def script(self) -> str | None:
        """The file that Python or torchrun is to run, if the command names one."""
        if self.form is Form.SCRIPT:
            return self.target
        for word in self.arguments if self.is_torchrun else ():
            if word in ("-m", "--module", "--no-python", "--no_python"):
                break
            if word.endswith(".py") and not word.startswith("-"):
                return word
        return None

    @property
    def name(self) -> str:
        """A short name for headlines: `train.py`, `pytest`, `-m package.train` or `-c`."""
        if self.script is not None:
            return PurePosixPath(self.script).name or self.script
        if self.is_pytest:
            return "pytest"
        if self.form is Form.PROGRAM:
            scripts = (each for each in self.words if re.fullmatch(r"[^-\s]\S*\.(py|sh)", each))
            return PurePosixPath(next(scripts, self.target)).name
        return f"-m {self.target}" if self.form is Form.MODULE else "-c"

    def __str__(self) -> str:
        return shlex.join(self.typed or self.words)


def split(words: Sequence[str]) -> tuple[list[str], list[str] | None]:
    """A verb's own words, and those after the first `--`: None if there is no `--`."""
    if "--" not in words:
        return list(words), None
    at = words.index("--")
    return list(words[:at]), list(words[at + 1 :])


def of_string(text: str) -> tuple[dict[str, str], list[str]]:
    """The leading `NAME=value` and the other words of a command that is quoted as for a shell."""
    try:
        words, raw = shlex.split(text), list(shlex.shlex(text, punctuation_chars=True))
    except ValueError as error:
        raise UserError(f"{str(error).lower()} in {text!r}") from None
    if operator := next((each for each in raw if not each.strip("();<>|&")), None):
        raise UserError(f"{operator} needs a shell: write \"bash -c '...'\"")
    settings = list(itertools.takewhile(_VARIABLE.match, words))
    if not any(words[len(settings) :][:1]):
        raise UserError(f"name the trusted run: {FORMS}")
    return dict(each.split("=", 1) for each in settings), words[len(settings) :]


def parse(words: Sequence[str]) -> Command:
    """A typed `python`, `pytest` or `torchrun` is dropped: the stack under test supplies it."""
    typed = tuple(words)
    if not typed or not typed[0]:
        raise UserError(f"name what to run after --: {FORMS}")
    first, rest = typed[0], typed[1:]
    program = PurePosixPath(first).name
    if _VARIABLE.match(first):
        raise UserError(f"{first}: set variables before torchrepro, which passes them on")
    if program in _MODULES:
        return Command(Form.MODULE, _MODULES[program], rest, typed=typed)
    if _PYTHON.fullmatch(program):
        return _python_command(rest, typed)
    if ".py::" in first:
        raise UserError(f"{first}: to run a test, write pytest before it")
    if first.startswith("-") or first.endswith(".py"):
        return _python_command(typed, typed)
    return Command(Form.PROGRAM, first, rest, typed=typed)


def _python_command(words: Sequence[str], typed: tuple[str, ...]) -> Command:
    """Python's own command line, in which `-uXdev`, `-um name` and `-mname` are all allowed."""
    left = list(words)
    options: list[str] = []
    while left and left[0].startswith("-") and left[0] != "-":
        word = left.pop(0)
        if word == "--":
            break
        if word == "--check-hash-based-pycs" and left:
            options += [word, left.pop(0)]
            continue
        for at, letter in enumerate(word[1:], start=2):
            if letter in _SWITCHES:
                options.append(f"-{letter}")
                continue
            if letter not in _WITH_VALUE:
                raise UserError(f"{word}: is not an option with which Python runs a program")
            if not word[at:] and not left:
                raise UserError(f"-{letter} needs a value after it")
            value = word[at:] or left.pop(0)
            if letter in "cm":
                return Command(Form(f"-{letter}"), value, tuple(left), tuple(options), typed)
            options += [f"-{letter}", value]
            break
    if not left or left[0] in ("", "-"):
        raise UserError(f"{shlex.join(typed)}: names no script, -m module or -c code")
    script = f"./{left[0]}" if left[0].startswith("-") else left[0]
    return Command(Form.SCRIPT, script, tuple(left[1:]), tuple(options), typed)
