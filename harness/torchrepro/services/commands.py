"""A user's COMMAND, checked against the files that are there."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from torchrepro.model import commands
from torchrepro.model.commands import Command
from torchrepro.model.errors import UserError


def read(words: Sequence[str]) -> Command:
    """The parsed command, whose script exists and can be read."""
    command = commands.parse(words)
    if command.script is None:
        return command
    script = Path(command.script)
    if not os.path.exists(script):
        is_quoted = len(words) == 1 and " " in words[0]
        hint = "; write the command without quotes round it" if is_quoted else ""
        raise UserError(f"{command.script}: no such file{hint}")
    if script.is_dir() and not (script / "__main__.py").is_file():
        raise UserError(f"{command.script}: is a folder with no __main__.py")
    if not os.access(script, os.R_OK):
        raise UserError(f"{command.script}: cannot be read")
    return command
