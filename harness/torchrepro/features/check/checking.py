"""Running a program under the checker, and making each of its findings ready to use."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torchrepro.features.check import following
from torchrepro.model.advisories.recognising import Sighted
from torchrepro.model.cells import modes
from torchrepro.model.errors import UserError
from torchrepro.model.known import triggers
from torchrepro.model.programs import checks
from torchrepro.model.programs.checks import Checked, Finding, Reached
from torchrepro.model.programs.commands import Command
from torchrepro.model.programs.gates import Gate
from torchrepro.model.programs.watched_runs import Ending, Process
from torchrepro.services import call_files, known_calls, watching
from torchrepro.services.execution.runner import Runner
from torchrepro.services.interpreter import Interpreter
from torchrepro.shared.logs import check_log
from torchrepro.shared.logs.lockstep_log import Warned
from torchrepro.shared.logs.watch_log import Settings
from torchrepro.shared.messages.stacks import Stack
from torchrepro.shared.operators.table import plain_name

ENTRIES = (*check_log.ENTRIES, Warned)
_MOST_CASES_RUN = 5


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
        return finish(command.name, processes, ending, interpreter, request.out)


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


def finish(
    program: str,
    processes: Sequence[Process],
    ending: Ending,
    interpreter: Interpreter,
    out: Path | None,
) -> Checked:
    checked = checks.gather(program, processes, ending)
    stack = checked.stack
    if stack is None:
        return checked
    findings = [_recognised(each, stack) for each in checked.findings]
    if out is not None:
        origin = f"Found by torchrepro check in {program}, on torch {stack.torch}."
        findings = _with_cases(findings, out, origin)
        with contextlib.suppress(KeyboardInterrupt):
            findings = findings if ending.interrupted else _tried_alone(findings, interpreter)
    calls = [(each.call, set(map(plain_name, each.operators))) for each in checked.met]
    met = known_calls.reached(calls, stack).values()
    reached = tuple(Reached(known, checked.met[at].place) for at, known in met)
    return replace(checked, findings=tuple(findings), reached=reached)


def _recognised(finding: Finding, stack: Stack) -> Finding:
    found = finding.investigation
    call = finding.function or finding.call or (found.call if found else None)
    if call is None:
        return finding
    is_smallest = found and found.reproduces and found.trigger and not found.call.is_overload
    smallest = found.call if found and is_smallest else None
    operators = triggers.names_in(call.source or "") if call.compiled else set()
    is_extreme = any(map(triggers.has_extreme_values, [call, finding.call or call]))
    sighted = Sighted(call, finding.judgement, smallest, operators, is_extreme)
    return replace(finding, known=known_calls.match(sighted, stack))


def _with_cases(findings: Sequence[Finding], out: Path, origin: str) -> list[Finding]:
    """Only an operator's first few findings were looked into. The others share a case."""
    paths = {
        id(each.investigation): call_files.write(
            out, each.investigation, origin, operator=each.operator, values_file=each.values_file
        )
        for each in {id(each.investigation): each for each in findings}.values()
        if each.investigation
    }
    first = {each.operator: each for each in reversed(findings) if each.investigation}
    found = []
    for each in findings:
        own = each if each.investigation else first.get(each.operator, each)
        path = paths.get(id(own.investigation))
        found.append(
            replace(each, investigation=own.investigation, case=str(path) if path else None)
        )
    return found


def _tried_alone(findings: Sequence[Finding], interpreter: Interpreter) -> list[Finding]:
    wanted = {
        each.case: modes.of_call(each.investigation.call)
        for each in findings
        if each.case and each.investigation and (each.investigation.reproduces or each.values_file)
    }
    fails = {}
    with contextlib.suppress(UserError), Runner(interpreter) as runner:
        for case, mode in list(wanted.items())[:_MOST_CASES_RUN]:
            fails[case] = call_files.run_alone(runner, Path(case), mode).outcome.failed
    return [replace(each, case_fails=fails.get(each.case or "")) for each in findings]
