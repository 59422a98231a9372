"""Judging a custom kernel's call: a program's live one, a case's, and one that `fuzz` made."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from torchrepro.shared.calls.description import Call
from torchrepro.shared.calls.judgements import Judgement, unchecked
from torchrepro.shared.calls.kernels import Relation
from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.messages.outcomes import Fault, FaultKind, Outcome
from torchrepro.worker.backend import flags, isolation
from torchrepro.worker.cases.exceptions import CaseError
from torchrepro.worker.judge.compare.mismatch_report import OutputVerdict
from torchrepro.worker.judge.function_call import FunctionCall, Upstream
from torchrepro.worker.judge.kernels import examination, triton_launches
from torchrepro.worker.judge.kernels.examination import Examination, Result
from torchrepro.worker.judge.kernels.kernel_call import UPSTREAM, KernelCall
from torchrepro.worker.judge.kernels.sandbox import SideEffect
from torchrepro.worker.judge.kernels.well_known import Formula
from torchrepro.worker.judge.references import placing
from torchrepro.worker.judge.subject import Named
from torchrepro.worker.ops import judging, rebuilding
from torchrepro.worker.ops.kernels import identities
from torchrepro.worker.ops.kernels.identities import KernelKind
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.trees import named_tensors

_TRIES = 3
"""A race inside a kernel does not show in every run."""
_recorders: list[Callable[..., None]] = []


def parameters(own: Any, count: int) -> list[str]:
    """A name for each of so many positional arguments."""
    kind, names = identities.kind_of(own), []
    if kind is KernelKind.OPERATOR:
        names = [each.name for each in getattr(own, own.overloads()[0])._schema.arguments]
    else:
        function = triton_launches.source_function(own) if kind is KernelKind.LAUNCH else own
        with contextlib.suppress(TypeError, ValueError):
            found = inspect.signature(getattr(function, "forward", function)).parameters.values()
            names = [each.name for each in found if each.kind <= each.POSITIONAL_OR_KEYWORD]
    if kind is KernelKind.FUNCTION and own.setup_context is torch.autograd.Function.setup_context:
        names = names[1:]
    return [names[at] if at < len(names) else f"argument{at}" for at in range(count)]


def bound(function: Any, own: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> FunctionCall:
    """With the grad mode and the autocast that are in force."""
    given = {**dict(zip(parameters(own, len(args)), args)), **kwargs}
    named = [pair for name, value in given.items() for pair in named_tensors(name, value)]
    tensors = dict({id(each): (name, each) for name, each in reversed(named)}.values())
    tensors = {name: each for name, each in named if tensors.get(name) is each}
    learns = torch.is_grad_enabled() and identities.kind_of(own) is not KernelKind.LAUNCH
    return FunctionCall(
        function,
        tuple(args),
        dict(kwargs),
        tensors,
        flags.autocast(placing.device_among(tensors.values()).type),
        tuple(name for name, each in tensors.items() if learns and each.requires_grad),
    )


def whole_memories(tensors: Collection[torch.Tensor]) -> list[torch.Tensor]:
    """A launch gets addresses, and may go wherever their storages let it."""
    distinct = {storages.identity(each): each for each in tensors}.values()
    return [each.new_empty(0).set_(storages.of(each)) for each in distinct]


def judge(
    kernel: KernelCall,
    got: Named | None = None,
    reference: Callable[..., Any] | None = None,
    formulas: Sequence[Formula] = (),
) -> tuple[Judgement, Result | None]:
    """A fault stands only if it shows again. The arguments are those of an `Examination`."""
    results: list[Result] = []

    def examine() -> Judgement:
        try:
            results.append(first := Examination(kernel, got, reference, formulas).run())
            if first.relation is None:
                return Judgement(Outcome.INCONCLUSIVE if first.unchecked else Outcome.PASS)
            again = (Examination(kernel, got, reference, formulas).run() for _ in range(_TRIES))
            if not any(each.relation for each in again):
                return unchecked(Reason.UNCONFIRMED, first.relation.value)
        except SideEffect as effect:
            return unchecked(Reason.SIDE_EFFECT, str(effect))
        found = replace(judging.of_verdicts(first.verdicts, [], []), relation=first.relation)
        if first.relation in (Relation.DERIVATIVE, Relation.LEFT_OUT):  # It compared no elements.
            lines = "\n".join(f"{e.output} {e.words}, by finite differences" for e in found.faults)
            found = replace(found, detail=lines, extent=lines)
        return found

    judgement = judging.safely(examine)
    if judgement.outcome is Outcome.INCONCLUSIVE and not judgement.unchecked:
        judgement = replace(judgement, unchecked=results[0].unchecked)
    return judgement, results[0] if results else None


def of_tensors(relation: Relation, names: Collection[str], words: str) -> Judgement:
    """For a fault that has no size. `words` follow the tensors' names."""
    faults = tuple(Fault(name, FaultKind.DIFFERS) for name in names)
    detail = f"{', '.join(names)} {words}"
    return Judgement(Outcome.WRONG, faults=faults, detail=detail, relation=relation)


def unwritten(result: Result) -> Judgement:
    count = sum(int(each.sum()) for each in result.unwritten.values())
    words = f"has {count:,} elements that depend on what fresh memory held"
    return of_tensors(Relation.UNWRITTEN, list(result.unwritten), words)


def overwritten(names: Collection[str]) -> Judgement:
    return of_tensors(Relation.OVERWRITES, names, "is changed, and autograd is not told")


def of_comparison(found: list[OutputVerdict]) -> Judgement:
    """Results that are equal bit for bit have no verdict."""
    return judging.of_verdicts(found, [], []) if found else Judgement(Outcome.PASS)


def judge_passes(
    kernel: KernelCall, upstream: Upstream | None, reference: Callable[..., Any] | None
) -> tuple[Judgement, list[Result]]:
    """The forward pass, and then the backward pass with `upstream` or made-up gradients."""
    judgement, forward = judge(kernel, None, reference)
    if not (forward and forward.base.differentiable and judgement.shows_no_fault):
        return judgement, [forward] if forward else []
    kernel = forward.kernel.with_upstream(examination.made_up_upstream(forward.base, upstream))
    backward, result = judge(kernel, None, reference, forward.formulas)
    return judgement if backward.outcome is Outcome.PASS else backward, [forward, result or forward]


def judge_alone(
    kernel: KernelCall,
    upstream: Upstream | None = None,
    reference: Callable[..., Any] | None = None,
    intact: Collection[str] = (),
) -> Judgement:
    """With no program to read them, unwritten elements count, as do changes of `intact` tensors."""
    judgement, results = judge_passes(kernel, upstream, reference)
    for each in results if judgement.shows_no_fault else ():
        if each.unwritten:
            return unwritten(each)
        if changed := [name for name in each.overwritten if name in intact]:
            return overwritten(changed)
    return judgement


def kernel_fault(
    kernel: Any,
    *args: Any,
    upstream: Sequence[torch.Tensor | None] = (),
    reference: Callable[..., Any] | None = None,
    intact: Sequence[str] = (),
    fresh: Sequence[str] | None = None,
    **kwargs: Any,
) -> str | None:
    """What is wrong with `kernel(*args, **kwargs)` by the oracles of `check`, if anything is.

    `upstream` has a gradient for each floating-point result. `intact` names the arguments that it
    must not overwrite. `fresh` marks a bare Triton launch, and names its uninitialised arguments.
    """
    own = identities.owner(kernel)
    function = own.apply if identities.kind_of(own) is KernelKind.FUNCTION else kernel
    given = {at: each for at, each in enumerate(upstream) if each is not None}
    call, reference = (
        bound(function, own, args, kwargs),
        reference or identities.references.get(own),
    )
    if unknown := {*intact, *(fresh or ())} - {*call.tensors, *(f"{UPSTREAM}{at}" for at in given)}:
        raise CaseError(
            f"{identities.name_of(own)} has no tensor named {', '.join(sorted(unknown))}"
        )
    with isolation.isolated():
        alone = standing_alone(call, fresh)
        if _recorders:
            _recorders[-1](alone.with_upstream(given), own, tuple(intact), reference)
            return None
        draw = _only(list(map(str, given)), lambda at, _: given[at]) if given else None
        found = judge_alone(alone, draw, reference, intact)
    if found.unchecked and found.unchecked.reason.is_gap:
        raise CaseError(f"{identities.name_of(own)} could not be judged: {found.unchecked.words}")
    return f"it {found.words}: {found.extent or found.detail}" if found.outcome.failed else None


@contextlib.contextmanager
def recording(found: Callable[..., None]) -> Iterator[None]:
    """Inside, `kernel_fault` judges nothing, and hands its call to `found`."""
    _recorders.append(found)
    try:
        yield
    finally:
        _recorders.pop()


def judge_call(call: Call, seed: int) -> Judgement:
    """Rebuilds a described call of a kernel, with made-up values."""
    assert call.kernel
    with isolation.isolated():
        live, how = rebuilding.rebuild(call, seed=seed).live, call.kernel
        reference = live.function.__globals__[how.reference] if how.reference else None
        kernel = standing_alone(replace(live, draw_upstream=None, is_in_place=False), how.fresh)
        return judge_alone(kernel, _only(call.gradients, live.draw_upstream), reference, how.intact)


def _only(places: Collection[str], draw: Any) -> Any:
    return lambda at, result: draw(at, result) if str(at) in places or not places else None


def standing_alone(call: FunctionCall, fresh: Collection[str] | None) -> KernelCall:
    if fresh is None:
        return KernelCall(call)
    blank = {name: torch.ones_like(call.tensors[name], dtype=torch.bool) for name in fresh}
    call = replace(call, differentiated=())
    return KernelCall(call, fresh=blank, memories=whole_memories(call.tensors.values()))
