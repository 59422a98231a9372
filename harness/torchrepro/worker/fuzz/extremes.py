"""Giving a sound call extreme values: ties, zeros, tails, huge and tiny sizes, NaN and Inf."""

from __future__ import annotations

import math
import random
from dataclasses import replace

import torch

from torchrepro.shared.calls import input_domains
from torchrepro.shared.calls.description import Call, Layout, Pattern, Spot, Values
from torchrepro.shared.calls.input_domains import Shape
from torchrepro.shared.operators import names
from torchrepro.shared.operators.traits import Family, Kind

CAUSE = "extreme values"
_PASS_ON_NAN = (Family.POOLING, Family.SOFTMAX, Family.SCAN)
"""With the elementwise operators and those that only move values, they owe what IEEE 754 says."""
_TAKE_ANY_FINITE = (*_PASS_ON_NAN, Family.ATTENTION, Family.RESAMPLING, Family.EMBEDDING)
_OVERFLOWS = "polynomial"
"""Far from zero their right values overflow, and torch gives NaN for those on purpose."""


def is_elementwise(function: str) -> bool:
    packet = getattr(torch.ops.aten, names.base(names.split(function)[1]), None)
    forms = [getattr(packet, each) for each in getattr(packet, "overloads", list)()]
    return any(each.name == "pointwise" for form in forms for each in getattr(form, "tags", ()))


def varied(call: Call, rng: random.Random) -> Call:
    """Unchanged where such values would be ill-posed, as they are for a matrix to be factorised."""
    traits, free = call.traits, [name for name in call.tensors if _is_free(call, name)]
    takes_any = is_elementwise(call.operator) or traits.kind is Kind.MOVE
    takes_any |= bool(call.source and not (call.order or call.reference))
    is_posed = takes_any or traits.family in _TAKE_ANY_FINITE or call.name.endswith("loss")
    is_posed &= traits.kin != _OVERFLOWS and not traits.support
    if not (free and is_posed) or traits.needs or call.flags.autocast:
        return call
    name = rng.choice([free[0], *free])
    layout = call.tensors[name]
    choices = _finite(layout, rng, is_unbounded=takes_any and not call.source)
    if takes_any or traits.family in _PASS_ON_NAN:
        odd = (Pattern(Spot.ELEMENT, each) for each in ("inf", "-inf", "nan"))
        choices += [Values(-2.0, 2.0, pattern=each) for each in odd]
    values = replace(rng.choice(choices), is_extreme=True)
    call = call.with_tensor(name, replace(layout, values=values))
    if abs(values.high) < 1e3 and not (values.pattern and values.pattern.spot is Spot.ELEMENT):
        return call
    # A formula's terms overflow long before its result does, and at NaN it has no gradient.
    tensors = {name: replace(each, requires_grad=False) for name, each in call.tensors.items()}
    return replace(call, tensors=tensors, order=0, gradients={})


def without(call: Call) -> Call:
    """With ordinary values in place of any that `varied` gave it."""
    odd = {k: v for k, v in call.tensors.items() if v.values and v.values.is_extreme}
    return replace(call, tensors={**call.tensors, **{k: replace(odd[k], values=None) for k in odd}})


def _is_free(call: Call, name: str) -> bool:
    """Whether its values may have either sign, so that no domain is known to bound them."""
    layout = call.tensors[name]
    if not (layout.is_float and layout.count) or layout.storage is not None or name == "out":
        return False
    draw = input_domains.of(call, name)
    is_signed = any(isinstance(each, float) and each < 0 for each in (draw.low, *draw.items))
    return "complex" not in layout.dtype and (draw.shape is Shape.NORMAL or is_signed)


def _finite(layout: Layout, rng: random.Random, *, is_unbounded: bool) -> list[Values]:
    info, sign = torch.finfo(getattr(torch, layout.dtype)), rng.choice((-1, 1))
    edge = round(math.log(info.max))  # Where an exponential overflows.
    power = 0.9 if is_unbounded else 0.2
    ranges = [(0.0, 0.0), (10.0, 40.0), (edge - 4.0, edge + 4.0)]
    ranges += [(size / 8, size) for size in (info.tiny**power, min(info.max**power, 1e30))]
    found = [Values(*sorted(float(f"{sign * end:.2g}") for end in each)) for each in ranges]  # type: ignore[arg-type]
    return found + [Values(-4.0, 4.0, pattern=Pattern(Spot.STEPS, e)) for e in ("0.5", "2.0")]
