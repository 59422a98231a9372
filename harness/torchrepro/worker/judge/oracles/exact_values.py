"""Holding sampled elements against exact arithmetic, for faults that a float64 kernel shares."""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from torchrepro.shared.calls.judgements import EXACT_VALUES
from torchrepro.shared.operators import names
from torchrepro.shared.operators.formats import FORMATS
from torchrepro.worker.judge.compare import magnitudes, precision
from torchrepro.worker.judge.compare.allowance import WORST_FACTOR, Allowance
from torchrepro.worker.judge.compare.mismatch_report import OutputVerdict
from torchrepro.worker.judge.compare.verdict import Comparison, judge
from torchrepro.worker.judge.oracles.formulas import exact
from torchrepro.worker.tensors.plain import as_real

BITS = 128
_SPREAD, _MOST_TERMS = 16, 64
_ROUNDINGS = 8.0
_MOST_LOST = 0.25
"""Of the result as a whole. Cancellation may cost a tail its digits, if the tail is not all."""
_MEANS = (1, "mean")


def is_defined(function: str) -> bool:
    return _name(function) in exact.OF_REALS


def _name(operator: str) -> str:
    """Most of `torch.special` are other names of plain operators."""
    name = names.base(names.split(operator)[1])
    return name if name in exact.OF_REALS else name.removeprefix("special_")


def wrong_values(
    operator: str, arguments: Mapping[str, Any], got: torch.Tensor
) -> list[OutputVerdict]:
    """`got` is the first result of an operator or a function. No verdict does not make it right."""
    name = _name(operator)
    tensors = [each for each in arguments.values() if isinstance(each, torch.Tensor)]
    is_complex = any(each.is_complex() for each in tensors)
    table = exact.OF_REALS if got.is_floating_point() else exact.OF_INTEGERS
    definition = (exact.OF_COMPLEX_NUMBERS if is_complex else table).get(name)
    has_ties = name in exact.AT_TIES and got.is_floating_point()
    if not (definition or has_ties) or not got.numel() or got.dtype is torch.bool:
        return []
    renamed = {"self": "x", "input": "x"}
    given = {renamed.get(k, k): v for k, v in arguments.items() if v is not None and k != "out"}
    got = got.detach()
    if definition:
        compared = _sampled(definition, given, got)
    else:
        compared = _at_ties(exact.AT_TIES[name], given, got)
    if compared is None or not (verdict := judge(compared)).fault:
        return []
    return [OutputVerdict(f"{EXACT_VALUES}output", compared, verdict, 0.0)]


def _at_ties(rule: Callable[..., Any], given: dict[str, Any], got: torch.Tensor) -> Comparison:
    right, is_tie = rule(**{**given, "x": given["x"].detach().to(got.device, torch.float64)})
    right, slack = torch.where(is_tie, right, got), FORMATS[precision.of_dtype(got.dtype)].roundoff
    return _comparison(got, right, magnitudes.finite_size(right) * (4 * slack) + 1e-300)


def _sampled(
    definition: exact.Definition, given: dict[str, Any], got: torch.Tensor
) -> Comparison | None:
    tensors = {k: v.detach() for k, v in given.items() if isinstance(v, torch.Tensor)}
    tensors = dict(zip(tensors, torch.broadcast_tensors(*tensors.values()))) if tensors else {}
    first = next(iter(tensors.values()), got)
    is_reduced = first.shape != got.shape
    if is_reduced and (got.dim() or not 0 < first.numel() <= _MOST_TERMS):
        return None
    places = list(range(first.numel())) if is_reduced else _telling([got, *tensors.values()])
    columns = {name: _elements(each, places) for name, each in tensors.items()}
    rows = [{**given, **{k: v[at] for k, v in columns.items()}} for at in range(len(places))]
    if not precision.is_float(got.dtype):
        right = got.clone(memory_format=torch.contiguous_format)
        for place, row in zip(places, rows):
            if (value := _whole(definition, row, got.dtype)) is not None:
                right.view(-1)[place] = value
        return Comparison(got, right, None)
    found = [_evaluated(definition, row, got.dtype) for row in rows]
    if is_reduced:
        if not all(found):
            return None
        share = 1 / len(found) if given.get("reduction", 1) in _MEANS else 1.0
        found, places = [tuple(share * sum(each) for each in zip(*found))], [0]
    return _compared(got, {place: each for place, each in zip(places, found) if each})


def _telling(tensors: list[torch.Tensor]) -> list[int]:
    """Some elements from all over, and each tensor's extremes: faults sit in tails and at poles."""
    count = tensors[0].numel()
    places = {*magnitudes.positions(count, _SPREAD, torch.device("cpu")).tolist(), count - 1}
    for each in tensors if count > _SPREAD else ():
        values = (
            each.abs() if each.is_complex() else each if each.element_size() > 1 else each.int()
        )
        sizes = values.abs()
        ends = (values.argmin(), values.argmax(), sizes.argmin(), sizes.argmax())
        places.update(torch.stack(ends).tolist())
    return sorted(places)


def _elements(tensor: torch.Tensor, places: list[int]) -> list[Any]:
    return tensor.take(torch.tensor(places, device=tensor.device)).tolist()


def _whole(definition: exact.Definition, row: dict[str, Any], dtype: torch.dtype) -> int | None:
    """None if anything is beyond the dtype's range, where torch leaves the result open."""
    info = torch.iinfo(dtype)
    with contextlib.suppress(ArithmeticError, TypeError):
        value = definition(**row)
        numbers = [each for each in (value, *row.values()) if not isinstance(each, str)]
        if all(info.min < each <= info.max or each == 0 for each in numbers):
            return int(value)
    return None


def _evaluated(definition: exact.Definition, row: dict[str, Any], dtype: torch.dtype) -> Any:
    """The exact value, its allowance, and what terms that cancel may add to that. Else None."""
    m, form = arithmetic(BITS), FORMATS[precision.of_dtype(dtype)]
    row = {k: float(v) if k in ("x", "other") and type(v) is int else v for k, v in row.items()}
    numbers: dict[str, Any] = {k: v for k, v in row.items() if isinstance(v, (float, complex))}
    parts = [p for v in numbers.values() for p in ([v.real, v.imag] if type(v) is complex else [v])]
    # At infinities, in subnormal numbers and on a branch cut, results are a matter of convention.
    is_on_an_axis = any(type(v) is complex and not (v.real and v.imag) for v in numbers.values())
    is_tiny = any(0 < abs(each) < torch.finfo(dtype).tiny for each in parts)
    if m is None or is_on_an_axis or is_tiny or not all(map(math.isfinite, parts)):
        return None
    step = _ROUNDINGS * min(form.roundoff, FORMATS["float32"].roundoff)

    def at(**changes: Any) -> Any:
        return definition(m, **{**row, **{k: m.convert(v) for k, v in numbers.items()}, **changes})

    with contextlib.suppress(Exception):  # A pole, an unknown option, or a series that diverges.
        value = at()
        if m.isnan(value) or (value.imag and not dtype.is_complex):
            return None
        if m.isinf(value):
            return float(value), 0.0, 0.0
        moved = sum(abs(at(**{k: m.convert(v) * (1 - step)}) - value) for k, v in numbers.items())
        allowed = WORST_FACTOR * form.limit * abs(value) + moved + torch.finfo(dtype).tiny
        cancelled = _ROUNDINGS * form.roundoff * max([1.0, *map(abs, parts)])
        return (complex if dtype.is_complex else float)(value), float(allowed), cancelled
    return None


def _compared(got: torch.Tensor, found: dict[int, Any]) -> Comparison | None:
    """None if the sample is right. Else all of `got`, whose other elements pass as they are."""
    if not found:
        return None
    values, allowed, cancelled = zip(*found.values())
    places = torch.tensor(list(found), device=got.device)
    right = torch.tensor(values, dtype=precision.widest(got.dtype), device=got.device)
    whole = max(magnitudes.rms(as_real(got)), magnitudes.rms(as_real(right)))
    limits = [each + min(more, _MOST_LOST * whole) for each, more in zip(allowed, cancelled)]
    most, own = right.real.new_tensor(limits).clamp(1e-300, 1e300), got.take(places)
    if got.is_complex():  # Once one part has overflowed, the other is left open.
        right = torch.where(right.to(got.dtype).isfinite(), right, own)
    if not judge(_comparison(own, right, most)).fault:
        return None
    ones = torch.ones_like(got, dtype=most.dtype)
    return _comparison(got, got.to(right).put(places, right), ones.put(places, most))


def _comparison(got: torch.Tensor, right: torch.Tensor, most: torch.Tensor) -> Comparison:
    most = torch.stack([most, most], -1) if got.is_complex() else most
    allowance, scale = Allowance(lambda _, window: most[window]), magnitudes.rms(as_real(right))
    return Comparison(as_real(got), as_real(right), allowance, scale or 1.0)


@functools.cache
def arithmetic(bits: int) -> Any:
    """A context of its own, as the program may use mpmath too. None before torch 2.0."""
    with contextlib.suppress(ImportError):
        context = importlib.import_module("mpmath").MPContext()
        context.prec = bits
        return context
    return None
