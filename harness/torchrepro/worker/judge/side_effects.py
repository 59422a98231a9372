"""Whether compiled functions change their inputs, and alias, as they do when run eagerly."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from torchrepro.shared.messages.outcomes import Fault, FaultKind, Outcome, Result
from torchrepro.shared.messages.progress import Phase, Reporter
from torchrepro.worker.backend import flags, kernels, memory
from torchrepro.worker.cases import outputs
from torchrepro.worker.cases.effects import EffectRecorder, Effects
from torchrepro.worker.cases.loaded_case import LoadedCase
from torchrepro.worker.cases.make import Make
from torchrepro.worker.cases.spec import Step
from torchrepro.worker.judge import later_calls
from torchrepro.worker.judge.compare import mismatch_report
from torchrepro.worker.judge.later_calls import LaterCalls
from torchrepro.worker.judge.subjects.step import StepSubject


def fault(
    reporter: Reporter,
    subject: LoadedCase,
    compiled: Sequence[Effects],
    observed: kernels.Observed,
    stem: str,
) -> Result | None:
    """`compiled` holds the calls of the cell's first step. Raises if they cannot be judged."""
    reporter.enter(Phase.VERDICT, subject.device)
    make, recorder = subject.make(), EffectRecorder()
    make.compiler = recorder.watching
    with flags.uncompiled(), memory.fresh_memory_as_nan(subject.device):
        subject.set_up(make)()
    if len(recorder.calls) != len(compiled):
        raise ValueError("the eager step makes other calls")
    suspects: set[str] = set()
    for number, (ours, eager) in enumerate(zip(compiled, recorder.calls)):
        if found := _wrong_aliasing(number, ours, eager):
            return found
        suspects.update(_named(number, name) for name in ours.after if _differs(name, ours, eager))
    if not suspects:
        return None
    # Rounding may explain the difference, and eager may be the wrong side.
    check = StepSubject(reporter, _returning(subject, suspects), make, observed)
    got = LaterCalls(outputs.snapshot(_inputs_afterwards(compiled, suspects)))
    judged = check.run(got, f"{stem}-inputs-{os.getpid()}")
    result = mismatch_report.result(judged, check.precision, checked=True)
    if result.outcome is Outcome.WRONG and _is_within_a_tolerance(result, subject):
        raise ValueError("an input is off by less than a tolerance that may be meant for it")
    if not result.checked:
        raise ValueError("an input differs from eager's, and has no sure reference")
    return result if result.outcome is Outcome.WRONG else None


def _is_within_a_tolerance(wrong: Result, subject: LoadedCase) -> bool:
    """A tolerance names an output, and nothing says which input that is."""
    limits = [each.limit for each in subject.options.tolerance.values()]
    is_drift = all(each.kind is FaultKind.OFF for each in wrong.faults)
    return is_drift and any(all(each.overall <= at for each in wrong.errors) for at in limits)


def _wrong_aliasing(number: int, ours: Effects, eager: Effects) -> Result | None:
    for (result, other), shares in ours.shares_memory.items():
        if eager.shares_memory.get((result, other), shares) != shares:
            found = Fault(_named(number, result), FaultKind.ALIASING)
            how = "shares memory" if shares else "shares no memory"
            message = f"{found.output} {found.words}: it {how} with {other}, unlike in eager"
            return Result(Outcome.WRONG, message=message, faults=(found,))
    return None


def _differs(name: str, ours: Effects, eager: Effects) -> bool:
    if name not in eager.after or _equal(ours.after[name], eager.after[name]):
        return False
    if _equal(ours.before[name], eager.before[name]):
        return True
    # It came from an earlier call, or was never filled, so only a needless change shows.
    is_kept = [_equal(each.before[name], each.after[name]) for each in (ours, eager)]
    return is_kept == [False, True]


def _equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    return not later_calls.difference(
        outputs.real(one, copy=False), outputs.real(other, copy=False)
    )


def _named(number: int, name: str) -> str:
    return f"call_{number}_{name}" if number else name


def _inputs_afterwards(calls: Sequence[Effects], names: set[str]) -> dict[str, torch.Tensor]:
    every = {_named(at, k): v for at, each in enumerate(calls) for k, v in each.after.items()}
    return {name: every[name] for name in sorted(names)}


def _returning(subject: LoadedCase, names: set[str]) -> LoadedCase:
    """The same case, with a step that returns these inputs as its compiled functions left them."""

    def function(make: Make, **arguments: Any) -> Step:
        recorder = EffectRecorder()
        make.compiler = recorder.watching
        step = subject.function(make, **arguments)

        def inputs() -> dict[str, torch.Tensor]:
            step()
            return _inputs_afterwards(recorder.calls, names)

        return inputs

    given = subject.options.reference
    options = replace(subject.options, reference="cpu" if callable(given) else given, tolerance={})
    return replace(subject, function=function, options=options)
