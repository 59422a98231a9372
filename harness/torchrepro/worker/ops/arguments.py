"""A call's arguments to and from the plain values of `Call.arguments`."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

_NAMED = {torch.dtype: "dtype", torch.layout: "layout", torch.memory_format: "memory_format"}


class NotRecordable(Exception):
    """A call that cannot be described. Its text says what it was made on."""


def encode(value: Any, name_of: Callable[[torch.Tensor], str], *, keeps_tuples: bool) -> Any:
    """Only indexing tells a tuple from a list."""
    if value is None or isinstance(value, (bool, str)):
        return value
    if isinstance(value, torch.Tensor):
        return {"tensor": name_of(value)}
    if isinstance(value, (tuple, list)):
        items = [encode(each, name_of, keeps_tuples=keeps_tuples) for each in value]
        return {"tuple": items} if keeps_tuples and isinstance(value, tuple) else items
    if isinstance(value, numbers.Integral):
        return operator.index(value)
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else {"float": str(float(value))}
    if isinstance(value, numbers.Complex):
        return {"complex": str(complex(value))}
    if isinstance(value, torch.device):
        return {"device": value.type}
    if type(value) in _NAMED:
        return {_NAMED[type(value)]: str(value).removeprefix("torch.")}
    if isinstance(value, slice):
        return {"slice": encode([value.start, value.stop, value.step], name_of, keeps_tuples=False)}
    if value is Ellipsis:
        return {"ellipsis": None}
    if isinstance(value, torch.Generator):
        return None  # Its call draws at random, and so is never judged.
    raise NotRecordable(f"an argument of type {type(value).__name__}")


def decode(value: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    if isinstance(value, (list, tuple)):
        return [decode(each, tensors) for each in value]
    if not isinstance(value, Mapping):
        return value
    ((kind, held),) = value.items()
    if kind == "tensor":
        return tensors[held]
    if kind in ("tuple", "slice"):
        items = decode(held, tensors)
        return tuple(items) if kind == "tuple" else slice(*items)
    if kind in _NAMED.values():
        return getattr(torch, held)
    readers: dict[str, Callable[[Any], Any]] = {
        "float": float,
        "complex": complex,
        "device": torch.device,
    }
    return Ellipsis if kind == "ellipsis" else readers[kind](held)
