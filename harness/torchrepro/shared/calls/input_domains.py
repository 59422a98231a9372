"""Which made-up values are valid for each tensor of a call.

A rebuilt call and a case file both draw by these rules, so they get the same values. Both sides
import this module.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from torchrepro.shared.calls.description import Call, Layout, Pattern, Spot, tensor_names
from torchrepro.shared.operators.formats import COMPLEX
from torchrepro.shared.operators.traits import Family, Traits


class Shape(Enum):
    NORMAL = auto()
    """Round zero, with `high` as its deviation."""
    UNIFORM = auto()
    WHOLE = auto()
    """Whole numbers from `low` to `high`."""
    RISING = auto()
    """Whole numbers from `low` on, in even steps that stay within `high`."""
    MASK = auto()
    """True but for one in four."""
    ITEMS = auto()


@dataclass(frozen=True)
class Draw:
    shape: Shape
    low: float = 0.0
    high: float = 1.0
    items: tuple[Any, ...] = ()
    pattern: Pattern | None = None


_POSITIVE_NAMES = re.compile(
    r"(running_var|save_var|save_invstd|invstd|rstd|total_weight)$"
    r"|(max_)?exp_avg_sqs|state_sums|.*scale$"
)
_HUGE = 1e30


def of(call: Call, name: str) -> Draw:
    layout = call.tensors[name]
    if layout.values and layout.values.items:
        return Draw(Shape.ITEMS, items=layout.values.items)
    parameter = next((k for k, v in call.arguments.items() if name in tensor_names(v)), name)
    pattern = layout.values.pattern if layout.values else None
    if pattern and pattern.spot in (Spot.ROW, Spot.START):  # The rest of the mask hides nothing.
        return Draw(Shape.ITEMS, items=(0.0 if layout.is_float else True,), pattern=pattern)
    if layout.is_float:
        return replace(_of_floats(call.traits, parameter, layout), pattern=pattern)
    return _of_whole_numbers(call, parameter, name)


def _of_floats(traits: Traits, parameter: str, layout: Layout) -> Draw:
    if values := layout.values:
        low, high = max(values.low, -_HUGE), min(values.high, _HUGE)
        if low == high:
            return Draw(Shape.ITEMS, items=(low, 0.0) if layout.dtype in COMPLEX else (low,))
        if low < 0 < high and 1 / 4 < -low / high < 4:
            # The furthest of n normal values lies about this many deviations out.
            reach = math.sqrt(2 * math.log(max(layout.count, 2)))
            return Draw(Shape.NORMAL, high=_short((high - low) / 2 / reach))
        return Draw(Shape.UNIFORM, low, high)
    if parameter in ("state_steps", "found_inf"):
        return Draw(Shape.ITEMS, items=(3.0 if parameter == "state_steps" else 0.0,))
    is_divisor = traits.domain == "divisor" and parameter in ("other", "tensor2")
    if is_divisor or _POSITIVE_NAMES.match(parameter) or traits.domain == "positive":
        return Draw(Shape.UNIFORM, 0.5, 1.5)
    is_probability = traits.domain == "probabilities" and parameter == "target"
    if is_probability or (traits.domain == "unit" and "grad" not in parameter):
        return Draw(Shape.UNIFORM, 0.05, 0.95)
    if parameter == "grid":
        return Draw(Shape.UNIFORM, -1.0, 1.0)
    if traits.family is Family.RECURRENT and re.match("w|params", parameter) and layout.shape:
        return Draw(Shape.NORMAL, high=_short(max(layout.shape[-1], 1) ** -0.5))
    return Draw(Shape.NORMAL)


def _of_whole_numbers(call: Call, parameter: str, name: str) -> Draw:
    layout = call.tensors[name]
    values, is_ctc = layout.values, call.traits.family is Family.CTC
    if layout.dtype == "bool":
        is_constant = values is not None and values.low == values.high
        return (
            Draw(Shape.ITEMS, items=(bool(values.low),))
            if values and is_constant
            else Draw(Shape.MASK)
        )
    if parameter == "offsets":
        return Draw(Shape.RISING, 0, _size(call, ("indices", "input"), 0) or 0)
    count = _index_range(call, parameter, name)
    if values:
        high = values.high if count is None else min(values.high, count - 1)
        # Below the range lie the indices that count from the end, and a loss's `ignore_index`.
        low = values.low if count is None else min(max(values.low, 0), high)
        return Draw(Shape.WHOLE, low, max(low, high))
    if count is not None:
        return Draw(Shape.WHOLE, 1 if is_ctc else 0, max(count - 1, 0))
    if parameter.endswith("lengths") and is_ctc:
        frames = _size(call, ("log_probs",), 0) or 1
        labels = _size(call, ("targets",), -1) or 1
        return Draw(
            Shape.ITEMS, items=(frames if parameter[0] == "i" else min(labels, frames // 2),)
        )
    if layout.dtype == "uint8" and call.traits.domain != "divisor":
        return Draw(Shape.WHOLE, 0, 255)
    return Draw(Shape.WHOLE, 1, 9)


def _index_range(call: Call, parameter: str, name: str) -> int | None:
    """How many places there are, if the tensor holds indices."""
    given, data, family = call.arguments, ("self", "input"), call.traits.family
    if family is Family.EMBEDDING and parameter in ("indices", "input"):
        return given.get("num_weights") or _size(call, ("weight",), 0)
    if parameter == "targets":
        return _size(call, ("log_probs",), -1)
    if parameter == "target":
        return _size(call, data, 1) or _size(call, data, 0)
    if family is Family.INDEXING and name != next(iter(call.tensors)):
        return min(next(iter(call.tensors.values())).shape, default=1)
    if parameter not in ("index", "indices"):
        return None
    if family in (Family.POOLING, Family.UNPOOLING):
        sizes = given.get("output_size") if family is Family.UNPOOLING else _shape(call, data)
        return math.prod((sizes or ())[-call.traits.rank :])
    if isinstance(given[parameter], list):
        names = [tensor_names(each) for each in given[parameter]]
        return _size(call, data, names.index([name]))
    if isinstance(given.get("dim"), int):
        return _size(call, data, given["dim"]) or 1
    return math.prod(_shape(call, data) or ())


def _shape(call: Call, parameters: tuple[str, ...]) -> tuple[int, ...] | None:
    names = tensor_names([call.arguments.get(each) for each in parameters])
    return call.tensors[names[0]].shape if names else None


def _size(call: Call, parameters: tuple[str, ...], axis: int) -> int | None:
    shape = _shape(call, parameters) or ()
    return shape[axis] if -len(shape) <= axis < len(shape) else None


def _short(number: float) -> float:
    return float(f"{number:.2g}")
