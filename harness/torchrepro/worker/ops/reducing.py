"""Looking into a faulty call: whether it fails alone, what it needs, and its workarounds."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import torch

from torchrepro.shared.calls import reduction_passes, workarounds
from torchrepro.shared.calls.description import Call
from torchrepro.shared.calls.judgements import Investigation, Judgement
from torchrepro.shared.calls.reduction_passes import CallReducer, ReductionPass
from torchrepro.shared.messages.outcomes import FaultKind, Outcome
from torchrepro.shared.reduce import Reducer
from torchrepro.shared.same_failure import Sameness, same_failure
from torchrepro.worker.ops import judging

Judge = Callable[[Call, int], Judgement]
"""It gets the seed of the made-up values."""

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
) -> Investigation:
    """`values` are its real ones. No new trial starts after `seconds`."""
    made_up = judge or _judge
    real = functools.partial(_judge, seed=0, values=values)
    seeds = () if call.traits.needs == "its forward pass" else dict.fromkeys((0, seed, 1))
    found = _UNUSABLE
    for each in seeds:
        if (found := made_up(call, each)).outcome.failed:
            own = functools.partial(_with_seed, made_up, each)
            advice = _advice(call, found, real if values and real(call).outcome.failed else own)
            reducer = _reduced(call, found, own, seconds, [*first_passes, *reduction_passes.ALL])
            least, judgement = reducer.best, reducer.result
            trigger = list(reduction_passes.conditions(least))
            if shapes := reduction_passes.shapes(least):
                trigger.append(f"{'smallest' if reducer.is_complete else 'seen'} with {shapes}")
            if each and same_failure(judgement, made_up(least, 0), Sameness.SIMILAR):
                each = 0
            return Investigation(least, judgement, each, True, False, tuple(trigger), advice)
    if not values or not (found := real(call)).outcome.failed:
        return Investigation(call, found)
    reducer = _reduced(call, found, real, seconds, reduction_passes.KEEPING_SIZES)
    needs = (*reduction_passes.conditions(reducer.best), "the program's own values")
    advice = _advice(call, found, real)
    return Investigation(reducer.best, reducer.result, 0, False, True, needs, advice)


def _reduced(
    call: Call,
    failure: Judgement,
    judge: Callable[[Call], Judgement],
    seconds: float,
    passes: Sequence[ReductionPass],
) -> CallReducer:
    def run(simpler: Call) -> Judgement:
        found = judge(simpler)
        return _UNUSABLE if _signs_of_misuse(found) - _signs_of_misuse(failure) else found

    reducer = Reducer(call, failure, run, Sameness.SIMILAR, seconds)
    for each in passes:
        each(reducer)
    return reducer


def _signs_of_misuse(found: Judgement) -> set[FaultKind]:
    """A smaller call can be invalid and not be refused, as where an index is then out of range."""
    return {each.kind for each in found.faults} & {FaultKind.SHAPE, FaultKind.NAN}


def _advice(call: Call, failure: Judgement, judge: Callable[[Call], Judgement]) -> tuple[str, ...]:
    """The cheapest workarounds that give right values."""
    found: list[str] = []
    for each in workarounds.Workaround:
        changed = workarounds.applied(each, call)
        # A part gets other values, which may be right by luck.
        may_be_luck = each in workarounds.PARTS and failure.outcome is Outcome.WRONG
        is_needless = each is workarounds.Workaround.SIXTEEN_PARTS and found
        if changed == call or may_be_luck or is_needless:
            continue
        if len(found) < _MOST_WORKAROUNDS and judge(changed).outcome is Outcome.PASS:
            found.append(each.advice(call))
    return tuple(found)


def _with_seed(judge: Judge, seed: int, call: Call) -> Judgement:
    return judge(call, seed)


def _judge(call: Call, seed: int, values: Mapping[str, torch.Tensor] | None = None) -> Judgement:
    try:
        return judging.judge_call(call, seed=seed, values=values)
    except Exception:  # A changed call may be one that cannot be built.
        return _UNUSABLE
