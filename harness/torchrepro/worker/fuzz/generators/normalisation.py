"""Batch, instance, group, layer, RMS and weight norm."""

from __future__ import annotations

import math
from typing import Any

from torchrepro.shared.calls.description import Call
from torchrepro.shared.operators.formats import HALVES
from torchrepro.worker.fuzz.sampler import CallSampler, F, generates


@generates("batch_norm", weight=10)
@generates("instance_norm", weight=4)
def with_statistics(name: str, draw: CallSampler) -> Call:
    is_batch = name == "batch_norm"
    batch, channels = draw.size(), draw.size(1)
    space = draw.sizes(draw.one(0 if is_batch else 1, 1, 2, 2, 3), 1)
    count = math.prod(space) * (batch if is_batch else 1)
    draw.require(count != 1 and _has_a_spread(draw, count))
    dtype, learns = _parameters_dtype(draw), draw.chance(0.65)
    keeps = not learns or draw.chance()
    return draw.call(
        F + name,
        input=draw.tensor(batch, channels, *space),
        running_mean=draw.tensor(channels, dtype=dtype, grad=False) if keeps else None,
        running_var=draw.tensor(channels, dtype=dtype, within=(0.5, 2), grad=False)
        if keeps
        else None,
        **_affine(draw, [channels], dtype),
        **{"training" if is_batch else "use_input_stats": learns},
    )


@generates("group_norm", weight=6)
def group_norm(name: str, draw: CallSampler) -> Call:
    batch, groups = draw.size(), draw.one(1, 2, 3, 4, 8)
    channels, space = groups * draw.size(1), draw.sizes(draw.one(0, 1, 2, 2, 3), 1)
    draw.require(_has_a_spread(draw, channels // groups * math.prod(space)))
    return draw.call(
        F + name,
        input=draw.tensor(batch, channels, *space),
        num_groups=groups,
        **_affine(draw, [channels], _parameters_dtype(draw)),
    )


@generates("layer_norm", "rms_norm", weight=5)
def over_last_axes(name: str, draw: CallSampler) -> Call:
    rows, features = draw.sizes(draw.one(0, 1, 1, 2)), draw.sizes(draw.one(1, 1, 2), 1)
    affine = _affine(draw, features, _parameters_dtype(draw))
    if name == "rms_norm":  # Its default follows the dtype, so float64 would compute another thing.
        affine = {"weight": affine["weight"], "eps": 1e-5}
    return draw.call(
        F + name, input=draw.tensor(*rows, *features), normalized_shape=features, **affine
    )


@generates("_weight_norm")
def weight_norm(name: str, draw: CallSampler) -> Call:
    shape = draw.sizes(draw.one(2, 3, 4), 1)
    dim = draw.one(0, 0, 1, len(shape) - 1)
    gains = [size if axis == dim else 1 for axis, size in enumerate(shape)]
    v = draw.tensor(*shape, within=(0.25, 2))
    return draw.call(f"torch.{name}", v=v, g=draw.tensor(*gains), dim=dim)


def _has_a_spread(draw: CallSampler, count: int) -> bool:
    """Two or three values can lie so close that a mean in 16 bits loses their differences."""
    return draw.dtype not in HALVES or count not in (2, 3)


def _parameters_dtype(draw: CallSampler) -> str:
    """Mixed precision keeps a norm's parameters in float32."""
    return "float32" if draw.dtype in HALVES and draw.chance() else draw.dtype


def _affine(draw: CallSampler, shape: list[int], dtype: str) -> dict[str, Any]:
    return {name: draw.maybe(draw.tensor(*shape, dtype=dtype), 0.75) for name in ("weight", "bias")}
