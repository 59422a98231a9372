"""Calls near one of a custom kernel, which knows no valid sizes but its own and checks few."""

from __future__ import annotations

import random
from dataclasses import replace

from torchrepro.shared.calls import call_changes
from torchrepro.shared.calls.description import Call, Values
from torchrepro.worker.fuzz import layouts

_EDGES = (1, 2, 3, 15, 17, 31, 33, 48, 63, 65, 96, 127, 129, 255, 257, 1023, 1025)
_MOST_ELEMENTS = 1 << 18
_SCALES = (1e-3, 1 / 16, 8, 64)


def near(call: Call, rng: random.Random) -> Call:
    """A bare launch takes its sizes and strides as numbers, so only its values can change."""
    assert call.kernel
    if call.kernel.fresh is None:
        for _ in range(rng.choice((0, 1, 1, 2))):
            call = _resized(call, rng)
        if rng.random() < 0.4:
            call = layouts.varied(call, rng, call.tensors)
    return _revalued(call, rng) if rng.random() < 0.4 else call


def _resized(call: Call, rng: random.Random) -> Call:
    """All axes of one size change together, unless another argument may depend on that size."""
    sizes = sorted({size for each in call.tensors.values() for size in each.shape if size > 1})
    if not sizes or any(each.values and each.values.items for each in call.tensors.values()):
        return call
    old = rng.choice(sizes)
    new, axes = rng.choice((*_EDGES, old - 1, old + 1)), call_changes.anywhere(call, old)
    numbers = [each for each in call.arguments.values() if type(each) is int and each > 0]
    if any(not each % old for each in numbers) or not call_changes.can_resize(call, axes):
        return call
    changed = call_changes.resized(call, axes, new)
    for name, each in changed.tensors.items():
        if each.count > max(_MOST_ELEMENTS, call.tensors[name].count):
            return call
        if each.values and not each.is_float and new <= each.values.high < old:  # An index.
            changed = changed.with_tensor(name, replace(each, values=Values(0, new - 1)))
    return changed


def _revalued(call: Call, rng: random.Random) -> Call:
    """Only a tensor that had both signs, since any other may have a domain."""
    ranges = {k: v.values for k, v in call.tensors.items() if v.is_float and v.values}
    free = [name for name, each in ranges.items() if each.low < 0 < each.high]
    if not free:
        return call
    name, scale = rng.choice(free), rng.choice(_SCALES)
    low, high = ranges[name].low, ranges[name].high
    values = rng.choice((Values(low * scale, high * scale), Values(high, 2 * high - low)))
    return call.with_tensor(name, replace(call.tensors[name], values=values))
