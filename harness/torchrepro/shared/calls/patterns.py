"""What a fault may need of a tensor's values, in a form that holds none of the user's own."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from torchrepro.shared.calls.description import Call, Pattern, Spot
from torchrepro.shared.calls.reduction_passes import CallReducer

_ORDINARY = (1e-3, 1e3)


def planted(call: Call) -> Iterator[Call]:
    """The call with each pattern that its real values had, one at a time."""
    for name, layout in call.tensors.items():
        values = layout.values
        if values is None or values.items or layout.storage is not None:
            continue
        ends = [Pattern(Spot.ELEMENT, repr(e)) for e in (values.low, values.high) if _is_odd(e)]
        for each in (*values.seen, *(ends if layout.is_float else ())):
            yield call.with_tensor(name, replace(layout, values=replace(values, pattern=each)))


def use_ordinary_values(reducer: CallReducer) -> None:
    """A reduction pass. A range that is left after it is one that the fault needs."""
    for name, layout in reducer.best.tensors.items():
        if layout.is_float and layout.values and not layout.values.items:
            pattern = layout.values.pattern
            plain = replace(layout.values, low=-1.0, high=1.0) if pattern else None
            reducer.keep(reducer.best.with_tensor(name, replace(layout, values=plain)))


def conditions(call: Call) -> Iterator[str]:
    for name, layout in call.tensors.items():
        values = layout.values
        if not values or values.items:
            continue
        if values.pattern:
            yield f"{name} {values.pattern.spot.value.format(float(values.pattern.value))}"
        elif layout.is_float and values.low == values.high:
            yield f"{name} is {values.low:.2g} throughout"
        elif layout.is_float:
            yield f"{name} lies between {values.low:.2g} and {values.high:.2g}"


def coarse(low: float, high: float, *, most: float | None) -> tuple[float, float]:
    """A range by powers of two. `most` is the largest value of a floating-point dtype.

    Floats round outwards, which never passes 0 or 1, where domains end. Whole numbers round
    towards 0, so that an index stays valid.
    """
    if most is None:
        return min(_power(low, math.floor), 1.0 if low < high else math.inf), _power(
            high, math.floor
        )
    if low == high:
        ends = [_power(low, round)] * 2
    else:
        ends = [
            _power(low, math.ceil if low < 0 else math.floor),
            _power(high, math.floor if high < 0 else math.ceil),
        ]
    return max(min(ends[0], most), -most), max(min(ends[1], most), -most)


def _power(value: float, rounded: Callable[[float], int]) -> float:
    return value and math.copysign(2.0 ** min(rounded(math.log2(abs(value))), 1023), value)


def _is_odd(value: float) -> bool:
    return bool(value) and not _ORDINARY[0] < abs(value) < _ORDINARY[1]
