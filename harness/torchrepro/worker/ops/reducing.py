"""Looking into a faulty call: whether it fails alone, what it needs, and its workarounds."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import torch

from torchrepro.shared.calls import patterns, reduction_passes, workarounds
from torchrepro.shared.calls.description import Call
from torchrepro.shared.calls.judgements import Investigation, Judgement
from torchrepro.shared.calls.reduction_passes import CallReducer, ReductionPass
from torchrepro.shared.messages.outcomes import FaultKind, Outcome
from torchrepro.shared.reduce import Reducer
from torchrepro.shared.same_failure import Sameness, same_failure
from torchrepro.worker.ops import judging, rebuilding

Judge = Callable[[Call, int], Judgement]
"""It gets the seed of the made-up values."""
Trial = tuple[Call, Callable[[Call], Judgement]]
"""A faulty call, and what judges its changes."""

_MOST_WORKAROUNDS = 2
"""More would not fit the line of an answer."""
_UNUSABLE = Judgement(Outcome.INCONCLUSIVE)


def investigate(
    call: Call,
    *,
    seed: int = 0,
    values: Mapping[str, torch.Tensor] | None = None,
    seconds: float = 10.0,
    judge: Judge | None = None,
    first_passes: Sequence[ReductionPass] = (),
    has_patterns: bool = False,
) -> Investigation:
    """`values` are its real ones. No new trial starts after `seconds`.

    With `has_patterns`, made-up values may be given a pattern that the real ones had.
    """
    made_up = judge or _judge
    real = functools.partial(_judge, seed=0, values=values)
    seeds = () if call.traits.needs == "its forward pass" else dict.fromkeys((0, seed, 1))
    starts = [(call, each) for each in seeds]
    starts += [(each, 0) for each in patterns.planted(call)] if has_patterns and seeds else []
    found = _UNUSABLE
    for start, each in starts:
        if (found := made_up(start, each)).outcome.failed:
            own = functools.partial(_with_seed, made_up, each)
            passes = [*first_passes, *reduction_passes.ALL]
            reducer = _reduced(start, found, own, seconds, passes)
            least, judgement = reducer.best, reducer.result
            trials: list[Trial] = [
                (call, real) if values and real(call).outcome.failed else (start, own)
            ]
            trigger = list(reduction_passes.conditions(least))
            if judge is None:  # Another judge takes no values.
                kept = _keeping_values(least, each)
                trials.append((least, kept))
                trigger = _conditions(least, judgement, kept)
            trigger += patterns.conditions(least) if patterns.use_ordinary_values in passes else ()
            if shapes := reduction_passes.shapes(least):
                trigger.append(f"{'smallest' if reducer.is_complete else 'seen'} with {shapes}")
            if each and same_failure(judgement, made_up(least, 0), Sameness.SIMILAR):
                each = 0
            advice = _advice(found, trials)
            return Investigation(least, judgement, each, True, False, tuple(trigger), advice)
    if not values or not (found := real(call)).outcome.failed:
        return Investigation(call, found)
    reducer = _reduced(call, found, real, seconds, reduction_passes.KEEPING_SIZES)
    needs = (*reduction_passes.conditions(reducer.best), "the program's own values")
    advice = _advice(found, [(call, real), (reducer.best, real)])
    return Investigation(reducer.best, reducer.result, 0, False, True, needs, advice)


def _keeping_values(call: Call, seed: int) -> Callable[[Call], Judgement]:
    """Judges changes of a call on its own made-up values. Another layout would draw others."""
    values = rebuilding.rebuild(call, seed=seed).live.tensors

    def judge(changed: Call) -> Judgement:
        fits = all(values[name].shape == each.shape for name, each in changed.tensors.items())
        return _judge(changed, seed, values if fits else None)

    return judge


def _conditions(call: Call, failure: Judgement, judge: Callable[[Call], Judgement]) -> list[str]:
    """A tensor may be expanded only as a way to repeat its values."""
    repeating = []
    for name, layout in call.tensors.items():
        dense = call.with_tensor(name, layout.dense())
        if layout.is_expanded and same_failure(failure, judge(dense), Sameness.SIMILAR):
            call = dense
            repeating.append(f"{name} repeats its values")
    return [*reduction_passes.conditions(call), *repeating]


def _reduced(
    call: Call,
    failure: Judgement,
    judge: Callable[[Call], Judgement],
    seconds: float,
    passes: Sequence[ReductionPass],
) -> CallReducer:
    def run(simpler: Call) -> Judgement:
        found = judge(simpler)
        is_another = _is_slight(found) and not _is_slight(failure, most=-2)
        is_misuse = _signs_of_misuse(found) - _signs_of_misuse(failure)
        return _UNUSABLE if is_another or is_misuse else found

    reducer = Reducer(call, failure, run, Sameness.SIMILAR, seconds)
    for each in passes:
        each(reducer)
    return reducer


def _is_slight(found: Judgement, most: int = -3) -> bool:
    """A gross fault must not shrink into a slight one that the same operator has too."""
    return bool(found.faults) and all(e.order is not None and e.order <= most for e in found.faults)


def _signs_of_misuse(found: Judgement) -> set[FaultKind]:
    """A smaller call can be invalid and not be refused, as where an index is then out of range."""
    return {each.kind for each in found.faults} & {FaultKind.SHAPE, FaultKind.NAN}


def _advice(failure: Judgement, trials: Sequence[Trial]) -> tuple[str, ...]:
    """The cheapest workarounds that give right values, in the call as it was and in its case."""
    found: list[str] = []
    for each in workarounds.Workaround:
        changed = [(workarounds.applied(each, call), call, judge) for call, judge in trials]
        # A part gets other values, which may be right by luck.
        may_be_luck = each in workarounds.PARTS and failure.outcome is Outcome.WRONG
        is_needless = each is workarounds.Workaround.SIXTEEN_PARTS and found
        if may_be_luck or is_needless or any(new == old for new, old, _ in changed):
            continue
        is_right = (judge(new).outcome is Outcome.PASS for new, _, judge in changed)
        if len(found) < _MOST_WORKAROUNDS and all(is_right):
            found.append(each.advice(trials[0][0]))
    return tuple(found)


def _with_seed(judge: Judge, seed: int, call: Call) -> Judgement:
    return judge(call, seed)


def _judge(call: Call, seed: int, values: Mapping[str, torch.Tensor] | None = None) -> Judgement:
    try:
        return judging.judge_call(call, seed=seed, values=values)
    except Exception:  # A changed call may be one that cannot be built.
        return _UNUSABLE
