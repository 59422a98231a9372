"""Which part of the compiler a compile cell's failure comes from, and its workarounds.

torch's own bisector reruns a function in one process, which a crash would end. So its switches are
used from here, with a new cell for each try.
"""

import bisect
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torchrepro.features.shrink.workarounds import WorkaroundTrial
from torchrepro.model.cells import modes
from torchrepro.model.cells.records import Cell
from torchrepro.services.execution.runner import Job, Runner
from torchrepro.shared.calls.workarounds import Workaround
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.messages.tasks import CompilerChange


@dataclass(frozen=True)
class _Stage:
    name: str
    backend: str
    """The backend of `torch.compile` that goes this far and no further."""
    subsystems: tuple[str, ...] = ()


_EARLY = (
    _Stage("Dynamo", "eager"),
    _Stage("AOTAutograd", "aot_eager"),
    _Stage("AOTAutograd", "aot_eager_decomp_partition", ("decomposition",)),
)
_PASSES = ("pre_grad_passes", "joint_graph_passes", "post_grad_passes")
_INDUCTOR = _Stage("Inductor", "inductor", (*_PASSES, "cudagraphs", "lowerings"))
_SETTINGS = ("pattern_matcher = False", "max_fusion_size = 1", "inplace_buffers = False")
_SCALAR = "cpp.simdlen = 1"


@dataclass(frozen=True)
class Culprit:
    stage: str | None
    """None if it is not torch's compiler, or cannot be told."""
    evidence: str
    backend: str | None = None
    subsystem: str | None = None
    step: str | None = None
    """The pass or the operator with which the failure starts."""


def culprit(runner: Runner, job: Job, failure: Cell) -> Culprit:
    if runner.run(_eager(job)).outcome is failure.outcome:
        return Culprit(None, "it fails without torch.compile too")
    if job.case.is_script:
        return Culprit(None, "a plain script chooses its own backend")
    evidence = "it does not fail without torch.compile"
    for stage in _EARLY:
        cell = runner.run(replace(job, change=CompilerChange({"backend": stage.backend})))
        if any(each.startswith(_INDUCTOR.backend) for each in cell.backend):
            return Culprit(None, "the case calls torch.compile itself; use make.compile")
        if cell.outcome is failure.outcome:
            return _within(runner, job, failure, stage, f'it fails with backend="{stage.backend}"')
        if cell.outcome is Outcome.PASS:
            evidence = f'it passes with backend="{stage.backend}"'
        else:
            evidence += f', but backend="{stage.backend}" gives {cell.outcome.value}'
    if "custom" in failure.backend:
        return Culprit(None, f"it fails only with the case's own backend; {evidence}")
    return _within(runner, job, failure, _INDUCTOR, evidence)


def _within(runner: Runner, job: Job, failure: Cell, stage: _Stage, evidence: str) -> Culprit:
    """The first subsystem without which it passes, and the first of its steps that must go."""
    found = Culprit(stage.name, evidence, stage.backend)
    if not stage.subsystems:
        return found
    base = CompilerChange({} if stage is _INDUCTOR else {"backend": stage.backend})
    runner.run(replace(job, change=base))
    applied = runner.compiler_steps
    for subsystem in filter(applied.get, stage.subsystems):

        def outcome(kept: int, subsystem: str = subsystem) -> Outcome:
            change = replace(base, subsystem=subsystem, kept=kept)
            return runner.run(replace(job, change=change)).outcome

        if outcome(0) is Outcome.PASS:
            steps = applied[subsystem]
            counts = range(1, len(steps))
            first = bisect.bisect_left(counts, True, key=lambda n: outcome(n) is failure.outcome)
            return replace(found, subsystem=subsystem, step=steps[first])
    return found


def attempts(runner: Runner, job: Job, found: Culprit) -> Iterator[WorkaroundTrial]:
    """Timed, and the narrowest first. Each is named by what a user would write."""
    timed = replace(runner.settings, timed=True)
    for name, changed in _workarounds(job, found):
        cell = runner.run(changed, timed)
        if cell.outcome.ran:  # Otherwise this torch has no such setting.
            yield WorkaroundTrial(name, cell)


def _workarounds(job: Job, found: Culprit) -> Iterator[tuple[str, Job]]:
    statements = []
    if found.subsystem == "lowerings":
        operator = re.sub(r"_\d+$", "", str(found.step))
        statements.append(f"torch._inductor.lowering.make_fallback(torch.ops.aten.{operator})")
    if found.stage == _INDUCTOR.name:
        settings = [*_SETTINGS, *([_SCALAR] if job.mode.device == "cpu" else [])]
        statements += [f"torch._inductor.config.{each}" for each in settings]
    for statement in statements:
        yield statement, replace(job, change=CompilerChange(statement=statement))
    if found.subsystem in _PASSES:
        switches = {"BACKEND": "inductor", "SUBSYSTEM": found.subsystem, "MAX": "-1"}
        env = {f"TORCH_BISECT_{name}": value for name, value in switches.items()}
        variant = replace(job.variant, env={**job.variant.env, **env}, fresh=True)
        yield " ".join(map("=".join, env.items())), replace(job, variant=variant)
    if found.stage:
        for option, value in (("dynamic", False), ("backend", "aot_eager"), ("backend", "eager")):
            change = CompilerChange({option: value})
            yield f"torch.compile({option}={value!r})", replace(job, change=change)
    yield Workaround.UNCOMPILED.title, _eager(job)


def _eager(job: Job) -> Job:
    return replace(job, mode=modes.TORCH_DEFAULTS[job.mode.device])
