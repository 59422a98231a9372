"""A call at other sizes, in other dtypes and in other layouts. Both sides import this module."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torchrepro.shared.calls.description import Call, Layout, Values
from torchrepro.shared.operators.formats import COMPLEX, FORMATS

Axes = Mapping[str, tuple[int, ...]]
"""For some of a call's tensors, the axes that have one size and change together."""

GRADIENT = "gradient "
SHAPES = ("normalized_shape", "shape")
"""The arguments that spell out a tensor's shape."""


def layouts(call: Call) -> dict[str, Layout]:
    """Every layout of a call: its tensors, and its upstream gradients as `gradient N`."""
    return {**call.tensors, **{GRADIENT + key: each for key, each in call.gradients.items()}}


def with_layouts(call: Call, changed: Mapping[str, Layout]) -> Call:
    """`changed` has names that `layouts` gave."""
    return replace(
        call,
        tensors={name: changed.get(name, each) for name, each in call.tensors.items()},
        gradients={key: changed.get(GRADIENT + key, each) for key, each in call.gradients.items()},
    )


def all_dense(call: Call) -> Call:
    return with_layouts(call, {name: each.dense() for name, each in layouts(call).items()})


def on(call: Call, device: str) -> Call:
    tensors = {name: replace(each, device=device) for name, each in call.tensors.items()}
    gradients = {name: replace(each, device=device) for name, each in call.gradients.items()}
    return replace(call, device=device, tensors=tensors, gradients=gradients)


def at(call: Call, axis: int, size: int) -> Axes:
    """That axis of every tensor in which it has that size."""
    return {
        name: (axis % len(each.shape),)
        for name, each in layouts(call).items()
        if -len(each.shape) <= axis < len(each.shape) and each.shape[axis] == size
    }


def anywhere(call: Call, size: int) -> Axes:
    found = {
        name: tuple(axis for axis, own in enumerate(each.shape) if own == size)
        for name, each in layouts(call).items()
    }
    return {name: axes for name, axes in found.items() if axes}


def size_of(call: Call, axes: Axes) -> int:
    name = next(iter(axes))
    return layouts(call)[name].shape[axes[name][0]]


def can_resize(call: Call, axes: Axes) -> bool:
    """Whether another size there gives a call that is either valid, or refused by torch."""
    found = layouts(call)
    for name, chosen in axes.items():
        layout = found[name]
        has_structure = layout.values is not None and len(layout.values.items) > 2
        if layout.storage is not None or (has_structure and (any(chosen) or not layout.shape[2:])):
            return False
    if not (call.is_overload and call.traits.is_private):
        return True
    size = size_of(call, axes)
    is_batch = axes == anywhere(call, size) and all(each == (0,) for each in axes.values())
    return is_batch and size not in _numbers(list(call.arguments.values()))


def resized(call: Call, axes: Axes, size: int) -> Call:
    """An argument that spells out a shape follows."""
    old, found = size_of(call, axes), layouts(call)
    for name, chosen in axes.items():
        layout = found[name]
        shape = tuple(size if axis in chosen else n for axis, n in enumerate(layout.shape))
        found[name] = layout.reshaped(shape)
        if not layout.count and not layout.is_float:  # An empty index says nothing of its range.
            found[name] = replace(found[name], values=Values(items=(0,)))

    def follow(name: str, value: Any) -> Any:
        is_shape = name in SHAPES and isinstance(value, (list, tuple))
        return [size if each == old else each for each in value] if is_shape else value

    arguments = {name: follow(name, value) for name, value in call.arguments.items()}
    return replace(with_layouts(call, found), arguments=arguments, outputs=())


def main_dtype(call: Call) -> str:
    dtypes = [each.dtype for each in call.tensors.values()]
    floats = [each.dtype for each in call.tensors.values() if each.is_float]
    return (floats or dtypes or ["float32"])[0]


def working_dtype(call: Call) -> str:
    """Autocast's, if that is on."""
    return call.flags.autocast or main_dtype(call)


def retyped(call: Call, dtype: str) -> Call:
    """Tensors of the call's main dtype take another, if their values allow it."""
    old = main_dtype(call)
    changing = {name: each for name, each in layouts(call).items() if each.dtype == old}
    if _kind(old) != _kind(dtype) and any(e.values and e.values.items for e in changing.values()):
        return call

    def change(layout: Layout) -> Layout:
        new = replace(layout, dtype=dtype, values=_within(layout.values, dtype))
        return replace(new, requires_grad=layout.requires_grad and new.is_float)

    return replace(with_layouts(call, {k: change(v) for k, v in changing.items()}), outputs=())


def _kind(dtype: str) -> str:
    return (
        "float"
        if dtype in FORMATS
        else "complex"
        if dtype in COMPLEX
        else dtype.rstrip("0123456789")
    )


def _within(values: Values | None, dtype: str) -> Values | None:
    if values is None or values.items or _kind(dtype) in ("float", "complex"):
        return values
    if dtype == "bool":
        return Values(0.0, 1.0)
    low = max(-(-values.low // 1), 0.0 if dtype == "uint8" else -100.0)
    return Values(low, max(low, min(values.high // 1, 100.0)))


def _numbers(value: Any) -> list[int]:
    if isinstance(value, (list, tuple)):
        return [number for each in value for number in _numbers(each)]
    return [value] if type(value) is int else []
