"""Finding and replacing the tensors in nested lists, tuples and dicts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

_DEEPEST = 8
"""A program's own containers may hold themselves."""


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (tuple, list)):
        return [tensor for each in value for tensor in tensors_in(each)]
    return []


def numbered(name: str, key: object) -> str:
    """`hx0` for an item of a sequence, and `state_step` for one of a mapping."""
    return f"{name}{key}" if isinstance(key, int) and not name[-1].isdigit() else f"{name}_{key}"


def named_tensors(
    name: str, value: Any, join: Callable[[str, Any], str] = numbered, depth: int = _DEEPEST
) -> Iterator[tuple[str, torch.Tensor]]:
    """`join` names an item from its container's name and its key."""
    if isinstance(value, torch.Tensor):
        yield name, value
    elif depth and isinstance(value, (list, tuple, Mapping)):
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            if not isinstance(each, (int, float, str)):
                yield from named_tensors(join(name, key), each, join, depth - 1)


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """`change` gets everything that is no list, tuple or dict. A shape counts as one value."""
    if type(value) is dict:
        return {key: map_leaves(change, each) for key, each in value.items()}
    if not isinstance(value, (list, tuple)) or isinstance(value, torch.Size):
        return change(value)
    items = [map_leaves(change, each) for each in value]
    return items if isinstance(value, list) else getattr(value, "_make", tuple)(items)


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    return map_leaves(lambda each: change(each) if isinstance(each, torch.Tensor) else each, value)


def with_tensors(value: Any, tensors: Iterable[torch.Tensor]) -> Any:
    """`value` with its tensors replaced by `tensors`, in order."""
    supply = iter(tensors)
    return map_tensors(lambda _: next(supply), value)
