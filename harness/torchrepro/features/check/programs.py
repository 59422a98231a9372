"""A user's command on one stack, ready to be watched."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchrepro.model.programs.commands import Command
from torchrepro.model.programs.watched_runs import Ending, Process
from torchrepro.services.interpreter import Interpreter
from torchrepro.services.programs import watching
from torchrepro.services.programs.shared_input import SharedInput
from torchrepro.services.programs.workspaces import Workspace
from torchrepro.shared.logs.watch_log import Settings


@dataclass(frozen=True)
class Program:
    interpreter: Interpreter
    command: Command
    workspace: Workspace | None = None
    stdin: SharedInput | None = None
    """With these two, each of its runs starts as the first did."""

    def watch(
        self, settings: Settings, folder: Path, *shared: Path, **how: Any
    ) -> tuple[tuple[Process, ...], Ending]:
        """The logs go to `folder`, and the observers may write to `shared` too."""
        with contextlib.ExitStack() as undo:
            if self.workspace:
                how["view"] = undo.enter_context(self.workspace.fresh(folder, *shared))
            if self.stdin:
                how["stdin"] = undo.enter_context(self.stdin.from_the_start())
            return watching.run(self.interpreter, self.command, settings, folder, **how)
