"""A user's command on one stack, ready to be watched."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torchrepro.model.programs.commands import Command
from torchrepro.model.programs.watched_runs import Ending, Process
from torchrepro.services.interpreter import Interpreter
from torchrepro.services.programs import watching
from torchrepro.services.programs.shared_input import SharedInput
from torchrepro.services.programs.workspaces import Workspace, scratch_folder
from torchrepro.shared.logs.watch_log import Settings


@dataclass(frozen=True)
class Program:
    interpreter: Interpreter
    command: Command
    workspace: Workspace | None = None
    stdin: SharedInput | None = None
    """With these two, each of its runs starts as the first did."""
    variables: Mapping[str, str] = field(default_factory=dict)

    def uncompiled(self) -> "Program":
        return replace(self, variables={**self.variables, "TORCHDYNAMO_DISABLE": "1"})

    def watch(
        self, settings: Settings, folder: Path, *shared: Path, **how: Any
    ) -> tuple[tuple[Process, ...], Ending]:
        """The logs go to `folder`, and the observers may write to `shared` too."""
        with contextlib.ExitStack() as undo:
            if self.workspace:
                how["view"] = undo.enter_context(self.workspace.fresh(folder, *shared))
            if self.stdin:
                how["stdin"] = undo.enter_context(self.stdin.from_the_start())
            how["env"] = self.variables
            return watching.run(self.interpreter, self.command, settings, folder, **how)


@contextlib.contextmanager
def alike(*programs: Program, copies_folder: bool = False) -> Iterator[list[Program]]:
    """All their runs start from the same files, input and hashes, and change no file."""
    workspace = Workspace.of(*(each.command for each in programs), is_copied=copies_folder)
    hashes = {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0")}
    with scratch_folder() as folder:
        stdin = SharedInput(folder)
        yield [
            replace(each, workspace=workspace, stdin=stdin, variables={**hashes, **each.variables})
            for each in programs
        ]
