"""The runs that follow a program: a lead on the old stack, a follower on the new, and controls."""

import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path

from torchrepro.features.check.programs import Program
from torchrepro.model.programs.followed_runs import Followed, FollowedRun
from torchrepro.services.programs.workspaces import scratch_folder
from torchrepro.shared.codec import encode
from torchrepro.shared.logs import lockstep_log, meeting_log
from torchrepro.shared.logs.lockstep_log import Divergence, LockstepPlan, NoiseCheck, Role, Suspects
from torchrepro.shared.logs.meeting_log import MeetingPlan
from torchrepro.shared.logs.watch_log import Settings

BUDGET_BYTES = 4 << 30
_STRENGTHS = (1.0, 1.5)


def follow(old: Program, new: Program, steps: int | None) -> Followed:
    """With no `steps`, as far as the budget goes."""
    with scratch_folder() as shared:

        def run(program: Program, role: Role, strength: float = 1.0) -> FollowedRun:
            plan = LockstepPlan(role, str(shared), None if steps else BUDGET_BYTES, strength)
            return _run(program, plan, steps)

        lead = run(old, Role.LEAD)
        if lead.ending.interrupted or not lead.visits:
            return Followed(lead, FollowedRun())
        follower = run(new, Role.FOLLOW)
        if follower.ending.interrupted:
            return Followed(lead, follower)
        suspects = sorted(follower.all(Divergence), key=lambda each: each.time)
        found = Followed(lead, follower, tuple(suspects))
        for strength in _STRENGTHS:
            if found.divergences:
                named = json.dumps(encode(Suspects(found.divergences)))
                (shared / lockstep_log.SUSPECTS_FILE).write_text(named)
                control = run(old, Role.CONTROL, strength)
                if control.ending.interrupted:
                    return Followed(lead, replace(follower, ending=control.ending))
                found = found.after_control(control.all(NoiseCheck))
        return found


def _run(program: Program, plan: LockstepPlan, steps: int | None) -> FollowedRun:
    # The modules come first, to be seen before the follower takes over their results.
    modules = {"following.models": encode(MeetingPlan(is_in_lockstep=True))}
    settings = Settings({**modules, "following.calls": encode(plan)}, steps, root=os.getcwd())
    how = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    with scratch_folder() as folder:
        kinds, shared = (*lockstep_log.ENTRIES, *meeting_log.ENTRIES), Path(plan.folder)
        # Each stack's own check has held its compiled code against the eager code.
        return FollowedRun(
            *program.uncompiled().watch(settings, folder, shared, kinds=kinds, **how)
        )
