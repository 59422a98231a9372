"""A call's made-up values and its arguments as Python code.

A case file holds this code and a rebuilt call evaluates it, so both get the very same inputs. It
may use `torch`, `F` and a `Make`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torchrepro.shared.calls.description import Layout, Spot
from torchrepro.shared.calls.input_domains import Draw, Shape
from torchrepro.shared.operators import formats
from torchrepro.shared.operators.named_axes import StandIn


def tupled(items: Sequence[object]) -> str:
    return f"({', '.join(map(str, items))}{',' if len(items) == 1 else ''})"


def literal(value: Any) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, str) and value.isalnum():
        return f'"{value}"'
    return repr(value)


def argument(value: Any, variables: Mapping[str, str], device: str) -> str:
    """Of one of `Call.arguments`. `variables` has the code of each tensor."""

    def items(held: Any) -> list[str]:
        return [argument(each, variables, device) for each in held]

    if isinstance(value, (list, tuple)):
        return f"[{', '.join(items(value))}]"
    if not isinstance(value, Mapping):
        return "make.device" if value == device else literal(value)
    ((kind, held),) = value.items()
    if kind == "tensor":
        return variables[held]
    if kind in ("tuple", "slice"):
        return tupled(items(held)) if kind == "tuple" else f"slice({', '.join(items(held))})"
    if kind == "device":
        return "make.device" if held == device else literal(held)
    if kind in ("float", "complex"):
        return f'{kind}("{held}")'
    if kind == "dtype" and formats.is_float(held):
        return f"make.dtype(torch.{held})"
    return "..." if kind == "ellipsis" else f"torch.{held}"


def drawn(draw: Draw, layout: Layout, maker: str, sizes: Sequence[str]) -> str:
    """Dense values of these sizes, which have yet to be cast to the layout's dtype."""
    shape, count = tupled(sizes), " * ".join(sizes) or "1"
    if draw.pattern:
        plain = drawn(replace(draw, pattern=None), layout, maker, sizes)
        value = literal(float(draw.pattern.value))
        if draw.pattern.spot is Spot.STEPS:
            return f"(({plain}) / {value}).round() * {value}"
        if draw.pattern.spot is Spot.ROW:
            return f"({plain}).index_fill(-2, torch.tensor(0), {value})"
        if draw.pattern.spot is Spot.START:
            return f"({plain}).index_fill(-1, torch.arange({sizes[-1]} // 2), {value})"
        return f"({plain}).flatten().index_fill(0, torch.tensor(0), {value}).view({shape})"
    is_wide = layout.dtype in ("float64", "complex64", "complex128")
    how = f"{shape}, dtype=torch.{layout.dtype}" if is_wide else shape
    if draw.shape is Shape.NORMAL:
        return f"{maker}.randn({how})" + ("" if draw.high == 1 else f" * {draw.high!r}")
    if draw.shape is Shape.UNIFORM:
        width = float(f"{draw.high - draw.low:.15g}")
        shift = f" {'-' if draw.low < 0 else '+'} {abs(draw.low)!r}" if draw.low else ""
        return f"{maker}.rand({how}) * {width!r}{shift}"
    if draw.shape is Shape.WHOLE:
        return f"{maker}.randint({int(draw.low)}, {int(draw.high) + 1}, {shape})"
    if draw.shape is Shape.MASK:
        return f"{maker}.rand({shape}) < 0.75"
    if draw.shape is Shape.RISING:
        return f"torch.arange({count}).view({shape}) * {int(draw.high) // max(layout.count, 1)}"
    return _items(draw, layout, shape, count)


def stand_in(kind: StandIn, sizes: Sequence[str]) -> str:
    shape = tupled(sizes)
    if kind == "mask":  # The first key is always allowed: a row with none is NaN on some backends.
        return f"(torch.rand({shape}) < 0.8).index_fill(-1, torch.tensor(0), True)"
    if kind == "smooth image":
        corners = ", ".join([*sizes[:2], *["2"] * len(sizes[2:])])
        mode = "bilinear" if len(sizes) == 4 else "trilinear"
        return f'F.interpolate(torch.rand({corners}) + 1, {tupled(sizes[2:])}, mode="{mode}")'
    # On this lattice float32 finds each position exactly, so no sample falls across a pixel's edge.
    reach = 128 if kind == "grid" else 124
    return f"(torch.randint(-{reach}, {reach}, {shape}) + 0.5) / 128"


def _items(draw: Draw, layout: Layout, shape: str, count: str) -> str:
    parts = 2 if layout.dtype in formats.COMPLEX else 1
    items = [float(each) if isinstance(each, str) else each for each in draw.items]
    items = items[: max(layout.count, 1) * parts]
    dtype = ", dtype=torch.float64" if layout.is_float else ""
    if len(items) == 1:
        return f"torch.full({shape}, {literal(items[0])}{dtype})"
    code = f"torch.tensor([{', '.join(map(literal, items))}]{dtype})"
    if parts == 2:
        code = f"torch.view_as_complex({code}.view(-1, 2))"
    given = len(items) // parts
    if count.replace(" * ", "").isdecimal() and given == math.prod(map(int, count.split(" * "))):
        return f"{code}.view({shape})"
    return f"{code}[torch.arange({count}) % {given}].view({shape})"
