"""The runs that follow a program: a lead on the old stack, a follower on the new, and controls."""

from __future__ import annotations

import json
import os
import subprocess
from pathlib import Path
from typing import Any

from torchrepro.model.programs import followed_runs
from torchrepro.model.programs.commands import Command
from torchrepro.model.programs.followed_runs import Followed, FollowedRun
from torchrepro.services import watching
from torchrepro.services.interpreter import Interpreter
from torchrepro.shared.codec import encode
from torchrepro.shared.logs.lockstep_log import (
    SUSPECTS_FILE,
    CallTimes,
    Counts,
    Divergence,
    LockstepPlan,
    NoiseCheck,
    Role,
    Suspects,
)
from torchrepro.shared.logs.watch_log import Settings

BUDGET_BYTES = 4 << 30
_STRENGTHS = (1.0, 1.5)


def follow(old: Interpreter, new: Interpreter, command: Command, steps: int | None) -> Followed:
    """With no `steps`, as far as the budget goes."""
    with watching.scratch_folder() as shared:

        def run(interpreter: Interpreter, role: Role, strength: float = 1.0) -> FollowedRun:
            plan = LockstepPlan(role, str(shared), None if steps else BUDGET_BYTES, strength)
            return _run(interpreter, command, plan, steps)

        lead = run(old, Role.LEAD)
        if lead.ending.interrupted or not lead.calls:
            return Followed(lead, FollowedRun())
        follower = run(new, Role.FOLLOW)
        if follower.ending.interrupted:
            return Followed(lead, follower)
        suspects = sorted(follower.all(Divergence), key=lambda each: each.time)
        undecided: list[Divergence] = []
        noise_checks: list[NoiseCheck] = []
        for strength in _STRENGTHS:
            if suspects:
                _name_suspects(shared, suspects)
                control = run(old, Role.CONTROL, strength)
                if control.ending.interrupted:
                    return Followed(lead, FollowedRun(follower.processes, control.ending))
                suspects, unreached = followed_runs.after_control(suspects, control.all(NoiseCheck))
                undecided += unreached
                noise_checks += control.all(NoiseCheck)
        unsettled = tuple(each for each in noise_checks if each.unchecked)
        return Followed(lead, follower, tuple(suspects), tuple(undecided), unsettled)


def _run(
    interpreter: Interpreter, command: Command, plan: LockstepPlan, steps: int | None
) -> FollowedRun:
    settings = Settings({"following": encode(plan)}, steps, root=os.getcwd())
    variables = {
        # Each stack's own check has held its compiled code against the eager code.
        "TORCHDYNAMO_DISABLE": "1",
        "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0"),
    }
    quiet: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    kinds = (Divergence, NoiseCheck, Counts, CallTimes)
    with watching.scratch_folder() as folder:
        return FollowedRun(
            *watching.run(
                interpreter, command, settings, folder, kinds=kinds, env=variables, **quiet
            )
        )


def _name_suspects(shared: Path, suspects: list[Divergence]) -> None:
    (shared / SUSPECTS_FILE).write_text(json.dumps(encode(Suspects(tuple(suspects)))))
