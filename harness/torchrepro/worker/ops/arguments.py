"""A call's arguments as the plain values of `Call.arguments`."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable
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
        bounds = (value.start, value.stop, value.step)  # A bound may be a tensor of one element.
        return {"slice": [None if each is None else operator.index(each) for each in bounds]}
    if value is Ellipsis:
        return {"ellipsis": None}
    if isinstance(value, torch.Generator):
        return None  # Its call draws at random, and so is never judged.
    raise NotRecordable(f"an argument of type {type(value).__name__}")
