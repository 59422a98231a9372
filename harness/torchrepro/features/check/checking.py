"""Running a program under the checker, and making each of its findings ready to use."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from torchrepro.features.check import findings, following
from torchrepro.model.programs.checks import Checked
from torchrepro.model.programs.commands import Command
from torchrepro.model.programs.gates import Gate
from torchrepro.services import watching
from torchrepro.services.interpreter import Interpreter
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


def on_one_stack(interpreter: Interpreter, command: Command, request: CheckRequest) -> Checked:
    output = sys.stderr if request.keeps_stdout else None
    with watching.scratch_folder() as folder:
        processes, ending = watching.run(
            interpreter, command, request.settings, folder, kinds=ENTRIES, stdout=output
        )
        return findings.finish(command.name, processes, ending, interpreter, request.out)


def on_two_stacks(
    old: Interpreter,
    new: Interpreter,
    command: Command,
    request: CheckRequest,
    say: Callable[[str], None],
) -> Gate:
    say(f"torchrepro: checking {command.name} on the old stack")
    before = on_one_stack(old, command, replace(request, out=None))
    if before.ending.interrupted:
        return Gate(before, Checked(command.name, ending=before.ending))
    say(f"torchrepro: checking {command.name} on the new stack")
    after = on_one_stack(new, command, request)
    if after.ending.interrupted or not (before.coverage.calls and after.coverage.calls):
        return Gate(before, after)
    say("torchrepro: following both runs from one seed")
    return Gate(before, after, following.follow(old, new, command, request.steps))
