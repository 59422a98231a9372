"""`check --against`: the runs that hold one way of running a model against a trusted one."""

import os
import subprocess
import tempfile
from dataclasses import replace

from torchrepro.features.check.programs import Program
from torchrepro.model import text
from torchrepro.model.programs.meetings.allowances import Noise
from torchrepro.model.programs.meetings.held_runs import Held
from torchrepro.model.programs.meetings.recordings import Recording
from torchrepro.model.text import Progress
from torchrepro.services.execution import machine
from torchrepro.services.programs.workspaces import scratch_folder
from torchrepro.shared.codec import encode
from torchrepro.shared.logs import meeting_log
from torchrepro.shared.logs.meeting_log import MeetingPlan
from torchrepro.shared.logs.watch_log import Settings

_LAST_BYTES = 4096


def hold(trusted: Program, own: Program, steps: int | None, say: Progress) -> Held:
    """With no `steps`, as many as are cheap."""
    plan = MeetingPlan(steps, steps)
    held = _held(trusted, own, plan, say)
    if held.may_be_dropouts:
        say("torchrepro: the runs may draw other masks, so both run again with dropout off")
        held = _held(trusted, own, replace(plan, has_dropout=False), say)
    cause = held.cause
    if cause and any(each.is_compiled for each in held.runs):
        say("torchrepro: running both uncompiled, to see the modules inside")
        plain = (each.uncompiled() for each in (trusted, own))
        plan = replace(plan, steps=held.meeting.steps, has_dropout=held.has_dropout)
        runs = (
            e if not e.is_compiled else _record(p, plan)
            for e, p in zip(held.runs, plain, strict=False)
        )
        again = Held.of(next(runs), next(runs), has_dropout=held.has_dropout)
        again = replace(again, steps=again.steps[: plan.steps], noises=held.noises)
        return again if again.cause else replace(held, needs_the_compiler=not again.doubt)
    return held


def _held(trusted: Program, own: Program, plan: MeetingPlan, say: Progress) -> Held:
    say(f"torchrepro: following the trusted run, {trusted.command.name}")
    first = _record(trusted, plan)
    if not (first.ending.is_clean and first.has_a_model):
        return Held(first, Recording())
    say(f"torchrepro: following {own.command.name}")
    # One step more shows a run that goes on where the trusted one has ended.
    second = _record(own, replace(plan, steps=first.length + (not first.ending.stopped)))
    held = Held.of(first, second, has_dropout=plan.has_dropout)
    while not held.may_be_dropouts and (wanted := held.next_control()):
        side, steps = wanted
        say(f"torchrepro: measuring the rounding of {('the trusted', 'this')[side]} run")
        program = (trusted, own)[side].uncompiled()
        control = _record(program, replace(plan, steps=steps), "controls")
        base = held.runs[side]
        bases = [base, held.runs[1 - side]] if base.is_compiled else [base]
        noise = Noise(replace(control, names=base.names), bases, steps)
        held = replace(held, noises=(held.noises[0], noise) if side else (noise, held.noises[1]))
    return held


def _record(program: Program, plan: MeetingPlan, observer: str = "models") -> Recording:
    settings = Settings({f"following.{observer}": encode(plan)}, root=os.getcwd())
    with scratch_folder() as folder, tempfile.TemporaryFile() as said:
        how = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": said}
        processes, ending = program.watch(settings, folder, kinds=meeting_log.ENTRIES, **how)
        said.seek(max(said.seek(0, os.SEEK_END) - _LAST_BYTES, 0))
        last = text.uncoloured(said.read().decode(errors="replace")).strip().rpartition("\n")[2]
    return Recording(processes, ending, machine.redactor().text(last))
