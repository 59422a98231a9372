"""Describing a live call as a `Call`, which holds no tensor's values."""

from __future__ import annotations

import collections
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Number
from typing import Any

import torch

from torchrepro.shared.calls import patterns
from torchrepro.shared.calls.description import (
    ALIGNMENT,
    Call,
    Flags,
    Layout,
    Pattern,
    Spot,
    Values,
)
from torchrepro.shared.operators.table import traits_of
from torchrepro.shared.operators.traits import Family
from torchrepro.worker.backend import flags, isolation
from torchrepro.worker.judge.calls import operator_results
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.compare import magnitudes, precision
from torchrepro.worker.judge.references import placing
from torchrepro.worker.ops import arguments, functions
from torchrepro.worker.ops.arguments import NotRecordable as NotRecordable
from torchrepro.worker.tensors import masks, storages
from torchrepro.worker.tensors.plain import as_real, why_not_plain
from torchrepro.worker.tensors.trees import named_tensors

_SIMPLE = frozenset([int, bool, str, type(None)])
_VALUES = (Number, torch.dtype, torch.device, torch.layout, torch.memory_format)
# These give a call its structure, and say nothing of its data.
_KEPT_WHOLE = (
    "batch_sizes",
    "lengths",
    "input_lengths",
    "target_lengths",
    "state_steps",
    "scalars",
)


def key(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Hashable:
    """Equal for calls that a kernel cannot tell apart, but by their values."""
    devices: set[str] = set()
    is_whole = not functions.is_overload(function)
    found = _key((args, tuple(kwargs.items()) if kwargs else ()), devices, is_whole)
    device = "cuda" if "cuda" in devices else "cpu"
    above = (torch.is_grad_enabled(), flags.autocast(device)) if is_whole else ()
    return function, found, tuple(flags.in_force(device).values()), above


def _key(value: Any, devices: set[str], is_whole: bool) -> Hashable:
    if type(value) in _SIMPLE:
        return value  # type: ignore[no-any-return]
    if isinstance(value, torch.Tensor):
        check_plain(value)
        devices.add("cuda" if value.is_cuda else "cpu")
        offset = value.storage_offset() * value.element_size() % ALIGNMENT
        wants_grad = is_whole and value.requires_grad
        return value.shape, value.stride(), offset, value.dtype, value.is_cuda, wants_grad
    if isinstance(value, (tuple, list)):
        return tuple([_key(each, devices, is_whole) for each in value])
    if isinstance(value, float):
        return value if value in (0, 1) else float
    if isinstance(value, slice):
        return _key((value.start, value.stop, value.step), devices, is_whole)
    # Any other object may compare by running the program's code, and must not be kept alive.
    return value if isinstance(value, _VALUES) else type(value).__name__


def check_plain(tensor: torch.Tensor) -> None:
    """Raises `NotRecordable` for a tensor that is more than strides over memory."""
    if what := why_not_plain(tensor):
        raise NotRecordable(what)
    if not torch._C._has_storage(tensor):
        raise NotRecordable("tensors under vmap")


def by_parameter(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None
) -> dict[str, Any]:
    names = functions.parameters(function, args)
    names = [f"argument{at}" if each in (kwargs or ()) else each for at, each in enumerate(names)]
    return {**dict(zip(names, args)), **(kwargs or {})}


def tensors_of(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None
) -> dict[str, torch.Tensor]:
    """By the names of `Call.tensors`. One that is given twice has its first name."""
    found: dict[int, tuple[str, torch.Tensor]] = {}
    taken: set[str] = set()
    for parameter, value in by_parameter(function, args, kwargs).items():
        for name, tensor in named_tensors(parameter, value):
            while name in taken:
                name += "_"
            taken.add(name)
            found.setdefault(id(tensor), (name, tensor))
    return dict(found.values())


def describe(
    function: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    *,
    with_values: bool = False,
    source: str | None = None,
) -> Call:
    """`source` is the text of a function that is not torch's own."""
    path = function.__name__ if source else functions.path_of(function)
    if path is None:
        raise NotRecordable("a function that is not torch's own")
    tensors = tensors_of(function, args, kwargs)
    for each in tensors.values():
        check_plain(each)
    names = {id(each): name for name, each in tensors.items()}
    is_indexing = traits_of(path).family is Family.INDEXING
    given = {
        parameter: arguments.encode(value, lambda e: names[id(e)], keeps_tuples=is_indexing)
        for parameter, value in by_parameter(function, args, kwargs).items()
    }
    asks_for_gpu = {"device": "cuda"} in given.values()
    device = "cuda" if asks_for_gpu else placing.device_among(tensors.values()).type
    in_force = flags_of(function, device)
    wants_grad = in_force.grad and not functions.is_overload(function)
    layouts = _sharing(tensors)
    if not wants_grad:
        layouts = {name: replace(each, requires_grad=False) for name, each in layouts.items()}
    order = int(any(each.requires_grad for each in layouts.values()))
    call = Call(path, device, layouts, given, in_force, order=order, positional=len(args))
    call = replace(call, source=source)
    if functions.is_overload(function):
        returns = [str(each.type) for each in function._schema.returns]
        specified = operator_results.specified(OpCall.bind(function, args, kwargs))
        call = replace(call, returns_one=returns == ["Tensor"], specified=specified)
    return noting_values(call, tensors) if with_values else call


def flags_of(function: Any, device: str) -> Flags:
    attends = traits_of(functions.short_name(function)).family is Family.ATTENTION
    found = flags.of_a_call(device, attends=attends)
    if functions.is_overload(function):
        return found
    return replace(found, grad=torch.is_grad_enabled(), autocast=flags.autocast(device))


def noting_values(call: Call, tensors: Mapping[str, torch.Tensor]) -> Call:
    """With the range of each tensor's finite values."""
    with isolation.isolated():
        layouts = {
            name: replace(each, values=_values(name, tensors[name].detach()))
            for name, each in call.tensors.items()
        }
    return replace(call, tensors=layouts)


def layout(tensor: torch.Tensor) -> Layout:
    return Layout(
        tuple(tensor.shape),
        tensor.stride(),
        int(tensor.storage_offset()),
        precision.dtype_name(tensor.dtype),
        tensor.device.type,
        tensor.requires_grad,
    )


def _sharing(tensors: Mapping[str, torch.Tensor]) -> dict[str, Layout]:
    by_storage = collections.defaultdict(list)
    for name, each in tensors.items():
        if each.numel() and not each._is_zerotensor():
            by_storage[storages.identity(each), each.dtype].append(name)
    shared = [names for names in by_storage.values() if len(names) > 1]
    numbers = {name: number for number, names in enumerate(shared) for name in names}
    return {name: replace(layout(e), storage=numbers.get(name)) for name, e in tensors.items()}


def _values(name: str, tensor: torch.Tensor) -> Values | None:
    if not tensor.numel():
        return None
    real = as_real(tensor)
    if name.startswith(_KEPT_WHOLE):
        return Values(items=tuple(real.reshape(-1).tolist()))
    seen = tuple(_patterns(name, real))
    if not real.is_floating_point():
        return Values(*patterns.coarse(float(real.min()), float(real.max()), most=None), seen=seen)
    low, high = float(real.min()), float(real.max())
    if had_non_finite := not (math.isfinite(low) and math.isfinite(high)):
        real = real[real.isfinite()]
        low, high = (float(real.min()), float(real.max())) if real.numel() else (0.0, 0.0)
    low, high = patterns.coarse(low, high, most=min(torch.finfo(tensor.dtype).max, 1e308))
    return Values(low, high, had_non_finite=had_non_finite, seen=seen)


def _patterns(name: str, real: torch.Tensor) -> Iterator[Pattern]:
    if name in masks.NAMES and real.dim() > 1:
        is_masked = masks.hidden(real)
        value = repr(masks.filling(real))
        if is_masked.all(-1).any():
            yield Pattern(Spot.ROW, value)
        if is_masked[..., 0].any():
            yield Pattern(Spot.START, value)
    elif real.is_floating_point() and not magnitudes.is_finite(real):
        tests = {"nan": torch.isnan, "inf": torch.isposinf, "-inf": torch.isneginf}
        yield from (Pattern(Spot.ELEMENT, text) for text, test in tests.items() if test(real).any())
