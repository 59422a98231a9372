"""Running a program under the checker."""

import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from torchrepro.features.check import findings
from torchrepro.features.check.programs import Program
from torchrepro.model.programs import checks
from torchrepro.model.programs.checks import Checked
from torchrepro.services.interpreter import Interpreter
from torchrepro.services.programs import launching
from torchrepro.services.programs.workspaces import scratch_folder
from torchrepro.shared.logs import check_log
from torchrepro.shared.logs.lockstep_log import Warned
from torchrepro.shared.logs.watch_log import Settings

ENTRIES = (*check_log.ENTRIES, Warned)


@dataclass(frozen=True)
class CheckRequest:
    out: Path | None = Path("findings")
    """With None, no case is written."""
    steps: int | None = None
    every_call: bool = False
    save_tensors: bool = False
    keeps_stdout: bool = False
    """Whether the program's output goes to stderr, to leave stdout to the answer."""

    @property
    def settings(self) -> Settings:
        observers = {"warnings": {}, "checker": {"save_tensors": self.save_tensors}}
        return Settings(observers, self.steps, self.every_call, os.getcwd())


def on_one_stack(program: Program, request: CheckRequest) -> Checked:
    output = sys.stderr if request.keeps_stdout else None
    interpreter = program.interpreter
    with scratch_folder() as folder:
        processes, ending = program.watch(request.settings, folder, kinds=ENTRIES, stdout=output)
        torches, own = checks.working_torches(processes), launching.prefix(interpreter)
        other = next((each.python for each in torches if each.prefix != own), None)
        if other and os.path.exists(other):
            interpreter = Interpreter(other)
        found = findings.finish(program.command.name, processes, ending, interpreter, request.out)
    if (releases := sorted({each.version for each in torches}))[1:]:
        found = replace(found, trouble=f"its processes work with torch {' and '.join(releases)}")
    return replace(found, other_python=other)
