"""The ways in which a tensor's values can lie in memory."""

from __future__ import annotations

import random
from collections.abc import Collection, Sequence
from dataclasses import replace

from torchrepro.shared.calls import call_changes
from torchrepro.shared.calls.description import Call, Layout

ORDERS = ("plain", "permuted", "transposed", "channels last")
TWISTS = ("sliced", "padded", "offset", "expanded", "unit strides")


def unusual(call: Call) -> list[str]:
    return [name for name, each in call_changes.layouts(call).items() if not each.is_dense]


def varied(call: Call, rng: random.Random, written: Collection[str]) -> Call:
    """The call with other layouts: for one tensor, in one style for all, or each in its own.

    A tensor that is `written`, or whose values are given one by one, is never expanded.
    """
    found = {
        name: each
        for name, each in call_changes.layouts(call).items()
        if each.count and (each.shape or rng.random() < 0.3)
    }
    if not found:
        return call
    spread = rng.choice(("one", "one", "alike", "each"))
    style = _style(rng)
    layouts = {}
    for name in [rng.choice(list(found))] if spread == "one" else found:
        layout = found[name]
        order, twists = _style(rng) if spread == "each" else style
        if name in written or (layout.values and layout.values.items):
            twists = ["sliced" if each == "expanded" else each for each in twists]
        layouts[name] = arranged(layout, order, twists, rng)
    return call_changes.with_layouts(call, layouts)


def arranged(layout: Layout, order: str, twists: Sequence[str], rng: random.Random) -> Layout:
    shape = layout.shape
    axes = _outermost_first(len(shape), order, rng)
    long = [axis for axis in axes if shape[axis] > 1]
    sliced = rng.choice([*long, long[-1]]) if long and "sliced" in twists else None
    padded = rng.choice([*long, long[-1]]) if long and "padded" in twists else None
    expanded = _expanded(long, rng) if long and "expanded" in twists else []
    strides, span = [0] * len(shape), 1
    for axis in reversed(axes):
        if axis in expanded:
            continue
        strides[axis] = span * (rng.choice((2, 2, 3)) if axis == sliced else 1)
        span = strides[axis] * (
            max(shape[axis], 1) + (rng.choice((1, 3, 8)) if axis == padded else 0)
        )
    if "unit strides" in twists:
        for axis in (axis for axis in axes if shape[axis] == 1):
            strides[axis] = rng.choice((0, 1, 1, 3, span, span + 1, strides[axis]))
    offset = rng.choice((1, 1, 2, 3, 5)) if "offset" in twists else 0
    return replace(layout, strides=tuple(strides), offset=offset)


def _style(rng: random.Random) -> tuple[str, list[str]]:
    order = rng.choices(ORDERS, (4, 2, 1, 3))[0]
    count = rng.choices((0, 1, 2), (0 if order == "plain" else 6, 4, 1))[0]
    return order, rng.sample(TWISTS, count)


def _outermost_first(rank: int, order: str, rng: random.Random) -> list[int]:
    axes = list(range(rank))
    if order == "permuted":
        rng.shuffle(axes)
    elif order == "channels last" and rank > 2:
        axes.append(axes.pop(1))
    elif order != "plain":
        axes[-2:] = axes[-2:][::-1]
    return axes


def _expanded(long: list[int], rng: random.Random) -> list[int]:
    """One axis, or all of them, as in the gradient of a sum."""
    return long if rng.random() < 0.3 else [rng.choice(long)]
