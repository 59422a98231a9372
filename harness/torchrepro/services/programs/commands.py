"""A user's COMMAND, checked against the files that are there."""

import ast
import os
from collections.abc import Sequence
from pathlib import Path

from torchrepro.model.errors import UserError
from torchrepro.model.programs import commands
from torchrepro.model.programs.commands import Command, Form
from torchrepro.services import case_files


def read(words: Sequence[str]) -> Command:
    """The parsed command, whose script exists and can be read."""
    command = commands.parse(words)
    for option in ("-I", "-E", "-S"):
        if option in command.python_options:
            raise UserError(f"{option}: with it torchrepro cannot follow the program; leave it out")
    if len(words) == 1 and " " in words[0] and not os.path.exists(words[0]):
        raise UserError(f"{words[0]}: no such file; write the command without quotes round it")
    if command.form is Form.PROGRAM and os.sep in command.target:
        _check_program(command.target)
    if command.script is None:
        return command
    script = Path(command.script)
    if not os.path.exists(script):
        raise UserError(f"{command.script}: no such file")
    if script.is_dir() and not (script / "__main__.py").is_file():
        raise UserError(f"{command.script}: is a folder with no __main__.py")
    if not os.access(script, os.R_OK):
        raise UserError(f"{command.script}: cannot be read")
    return command


def _check_program(path: str) -> None:
    if not os.path.isfile(path):
        raise UserError(f"{path}: no such file")
    if not os.access(path, os.X_OK):
        raise UserError(f"{path}: is not executable; write bash or python before it")


def is_pytest_id(word: str) -> bool:
    """Whether it names ordinary tests: those of no case file, which do nothing as a script."""
    file, _, inside = word.partition("::")
    if not file.endswith(".py") or not os.path.isfile(file) or case_files.is_case_file(Path(file)):
        return False
    tree = case_files.parsed(Path(file))
    kinds = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
    defined = {each.name for each in tree.body if isinstance(each, kinds)}
    if inside:  # A plain script's own id is its file's name.
        name = inside.partition("[")[0]
        return name != Path(file).stem or (name in defined and name.startswith("test"))
    tests = {name for name in defined if name.lower().startswith("test")}
    used = {each.id for each in ast.walk(tree) if isinstance(each, ast.Name)}
    asserts_itself = any(isinstance(each, ast.Assert) for each in tree.body)
    return bool(tests) and not asserts_itself and used.isdisjoint({*tests, "__name__"})
