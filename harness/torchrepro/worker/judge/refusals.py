"""The calls that cannot be judged, as can be said before they run."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from torchrepro.shared.calls.judgements import Judgement, unchecked
from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.operators.traits import Family, Kind, Traits
from torchrepro.worker.judge.calls.op_call import OpCall, describe
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.plain import why_not_plain
from torchrepro.worker.tensors.trees import tensors_in


@functools.cache
def computes(overload: Any) -> bool:
    """False for an operator that makes a view or empty memory, or only answers a question."""
    traits = describe(overload).traits
    return traits.kind is not Kind.VIEW and traits.has_values and "Tensor" in str(overload._schema)


def of_call(call: OpCall) -> Judgement | None:
    """It holds for every call with these layouts."""
    traits = call.traits
    if not call.operator.is_aten:
        return unchecked(Reason.COLLECTIVE if traits.is_collective else Reason.CUSTOM_OPERATOR)
    if call.kind is Kind.RANDOM or call.draws_dropout:
        return unchecked(Reason.RANDOM)
    if not traits.has_float64_form:
        return unchecked(Reason.NO_FLOAT64_FORM)
    if traits.has_open_order or has_open_pivots(traits, call.tensors):
        return unchecked(Reason.OPEN_ORDER)
    if traits.reads_layout:
        return unchecked(Reason.READS_LAYOUT)
    return of_tensors(call.tensors)


def of_tensors(tensors: Iterable[torch.Tensor]) -> Judgement | None:
    for each in tensors:
        if why := why_not_plain(each):
            return unchecked(Reason.NO_VALUES if each.is_meta else Reason.NOT_PLAIN, why)
    return None


def of_writes(call: OpCall) -> Judgement | None:
    """An elementwise operator may write each element where it read it, and no other may.

    A product may also write its result over the term that it adds, and a running sum over its
    input, as their in-place forms do.
    """
    written: dict[int, list[torch.Tensor]] = {}
    for each in call.written:
        written.setdefault(storages.identity(each), []).append(each)
    given = [value for name, value in call.arguments.items() if name not in call.written_names]
    for read in tensors_in(given) if written else ():
        for each in written.get(storages.identity(read), ()):
            is_in_place = storages.is_same_view(each, read)
            is_in_place &= (
                call.traits.is_pointwise or call.traits.runs_in_place or _is_the_addend(call, read)
            )
            if not is_in_place and storages.share_elements(each, read):
                return unchecked(Reason.OVERLAP)
    return None


def _is_the_addend(call: OpCall, read: torch.Tensor) -> bool:
    given = [value for name, value in call.arguments.items() if name not in call.written_names]
    factors = tensors_in(given)[1:]
    is_a_factor = any(storages.overlap(read, each) for each in factors)
    return call.traits.family is Family.MATRIX and len(factors) == 2 and not is_a_factor


def has_open_pivots(traits: Traits, tensors: Sequence[torch.Tensor]) -> bool:
    return traits.has_pivots and any(each.is_complex() for each in tensors)


def leaves_a_tail(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether the groups of a grouped product end before the axis does that they cut."""
    ends = [int(each[-1]) for each in tensors if not each.is_floating_point()]
    left, right = tensors[:2]
    length = len(left) if right.dim() == 3 else right.shape[left.dim() - 2]
    return any(each < length for each in ends)
