"""The gate's runs: a check on each stack, and then both in lockstep."""

import contextlib
from dataclasses import replace
from pathlib import Path

from torchrepro.features.check import checking, following
from torchrepro.features.check.checking import CheckRequest
from torchrepro.features.check.programs import Program
from torchrepro.model.cells import modes
from torchrepro.model.errors import UserError
from torchrepro.model.programs import gates
from torchrepro.model.programs.checks import Checked
from torchrepro.model.programs.gates import Gate
from torchrepro.model.text import Progress
from torchrepro.services import call_files, environments
from torchrepro.services.execution.runner import Runner
from torchrepro.services.interpreter import Interpreter
from torchrepro.shared.messages.outcomes import Outcome


def run(old: Program, new: Program, request: CheckRequest, say: Progress) -> Gate:
    """The two come from `programs.alike`."""
    packages = gates.changed_packages(
        *(environments.packages_of(each.interpreter, say) for each in (old, new))
    )
    gate = replace(_compared(old, new, request, say), packages=packages)
    with contextlib.suppress(UserError):
        gate = replace(gate, old_cases=_wrong_on_the_old_stack(gate, old.interpreter))
    return gate


def _compared(old: Program, new: Program, request: CheckRequest, say: Progress) -> Gate:
    name = new.command.name
    say(f"torchrepro: checking {old.command.name} on the old stack")
    before = checking.on_one_stack(old, replace(request, out=None))
    if before.ending.interrupted:
        return Gate(before, Checked(name, ending=before.ending))
    say(f"torchrepro: checking {name} on the new stack")
    gate = Gate(before, checking.on_one_stack(new, request))
    if gate.is_interrupted or gate.stray or not (before.coverage.calls and gate.new.coverage.calls):
        return gate
    say("torchrepro: following both runs from one seed")
    return gate.after_following(following.follow(old, new, request.steps))


def _wrong_on_the_old_stack(gate: Gate, old: Interpreter) -> frozenset[str]:
    """Each check has data and samples of its own, so the old one may have missed an old fault."""
    cases = {
        each.case: modes.of_call(each.investigation.call)
        for each in gate.new_faults
        if each.case and each.case_fails and each.investigation and gates.is_followed(each)
    }
    if not cases or gate.followed is None or gate.is_interrupted:
        return frozenset()
    with Runner(old) as runner:
        cells = {k: call_files.run_alone(runner, Path(k), mode) for k, mode in cases.items()}
    return frozenset(case for case, cell in cells.items() if cell.outcome is Outcome.WRONG)
