"""The usual ways round a failure, applied to a case's operator calls without editing the case."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
from collections.abc import Callable
from typing import Any

import torch

from torchrepro.worker.backend import flags
from torchrepro.worker.cases import loading
from torchrepro.worker.cases.spec import SPEC_ATTRIBUTE, CaseFunction, Step
from torchrepro.worker.ops import operators
from torchrepro.worker.ops.operators import Operator, tensors_in

Run = Callable[[dict[str, Any]], Any]
"""Makes the call with other arguments."""

_NARROW = (torch.float16, torch.bfloat16)
_STATISTICS = ("running_mean", "running_var")


class _DoesNotApply(Exception):
    pass


def detoured(path: str, name: str, module: str) -> CaseFunction:
    """The case `name` of `path`, as a case of `module` that takes the way in TORCHREPRO_WAY."""
    spec = loading.load(path)[name]

    @functools.wraps(spec.function)
    def case(make: Any, **arguments: Any) -> Step:
        step = spec.function(make, **arguments)
        if make.is_reference:
            return step
        handler = Detour(os.environ["TORCHREPRO_WAY"], os.environ["TORCHREPRO_WAY_TAKEN"])

        @functools.wraps(step)
        def detoured_step() -> Any:
            with operators.intercepted(handler):
                return step()

        return detoured_step

    case.__module__ = module
    setattr(case, SPEC_ATTRIBUTE, dataclasses.replace(spec, function=case))
    return case


class Detour:
    """Takes `way` on each call that it fits, and creates the file `marker` if it ever does."""

    def __init__(self, way: str, marker: str) -> None:
        name, _, parts = way.partition(":")
        self._way: Any = functools.partial(_split, int(parts)) if parts else _WAYS[name]
        self._marker: str | None = marker

    def __call__(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def run(changed: dict[str, Any]) -> Any:
            named = {name: changed[name] for name in kwargs}
            return operator.original(*list(changed.values())[: len(args)], **named)

        try:
            return self._way(operator.name, operator.bind(args, kwargs), run, self._taken)
        except _DoesNotApply:
            return operator.original(*args, **kwargs)

    def _taken(self) -> None:
        """A file, which outlives a crash, says that the way changed something."""
        if self._marker:
            open(self._marker, "w").close()
            self._marker = None


def _each(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, (tuple, list)) and tensors_in(value):
        return tuple(_each(item, change) for item in value)
    return change(value) if isinstance(value, torch.Tensor) else value


def _converted(
    arguments: dict[str, Any], run: Run, change: Callable[[torch.Tensor], torch.Tensor]
) -> Any:
    changed = {name: _each(value, change) for name, value in arguments.items()}
    result = run(changed)
    for name in _STATISTICS:
        if changed.get(name) is not arguments.get(name):
            arguments[name].data.copy_(changed[name])
    return result


def _relaid(
    arguments: dict[str, Any], run: Run, taken: Callable[[], None], format_of: Callable[..., Any]
) -> Any:
    def relay(tensor: Any) -> Any:
        if tensor is None or tensor.is_nested or tensor.layout is not torch.strided:
            return tensor
        wanted = format_of(tensor)
        strides = torch.empty(tensor.shape, device="meta", memory_format=wanted).stride()
        if tensor.stride() == strides and not tensor.storage_offset() * tensor.element_size() % 16:
            return tensor
        taken()
        return tensor.clone(memory_format=wanted)

    # A recurrent layer's weights are views of one buffer by design.
    kept = {name: value for name, value in arguments.items() if name == "params"}
    rest = {**arguments, **dict.fromkeys(kept)}
    result = _converted(rest, lambda changed: run({**changed, **kept}), relay)
    for output in tensors_in(result):
        if output.requires_grad:
            output.register_hook(relay)
    return result


def _contiguous(_: str, arguments: dict[str, Any], run: Run, taken: Callable[[], None]) -> Any:
    return _relaid(arguments, run, taken, lambda _: torch.contiguous_format)


def _channels_last(name: str, arguments: dict[str, Any], run: Run, taken: Any) -> Any:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    if not re.search("conv|pool|(batch|group|instance)_norm", name):
        raise _DoesNotApply
    if arguments["input"].dim() not in formats:
        raise _DoesNotApply
    return _relaid(arguments, run, taken, lambda x: formats.get(x.dim(), torch.contiguous_format))


def _float32(_: str, arguments: dict[str, Any], run: Run, taken: Callable[[], None]) -> Any:
    tensors = [each for value in arguments.values() for each in tensors_in(value)]
    device = tensors[0].device.type
    if not flags.autocast(device) and not any(each.dtype in _NARROW for each in tensors):
        raise _DoesNotApply
    taken()
    with torch.autocast(device, enabled=False):
        result = _converted(arguments, run, lambda x: x.float() if x.dtype in _NARROW else x)
    return _each(result, lambda y: y.to(tensors[0].dtype) if y.is_floating_point() else y)


def _plain_attention(name: str, arguments: dict[str, Any], run: Run, taken: Any) -> Any:
    if name != "scaled_dot_product_attention":
        raise _DoesNotApply
    taken()
    with flags.math_attention():
        return run(arguments)


def _batch_axes(name: str, arguments: dict[str, Any]) -> tuple[dict[str, int], list[int]]:
    """The batch's axis in each argument and each result, where samples are independent."""
    first = next(iter(arguments.values()))
    if rank := re.search(r"(?:conv|pool)\D*(\d)d", name):
        return ({"input": 0} if first.dim() == int(rank[1]) + 2 else {}), [0, 0]
    if name in ("layer_norm", "rms_norm"):
        is_batched = first.dim() > torch.as_tensor(arguments["normalized_shape"]).numel()
        return ({"input": 0} if is_batched else {}), [0]
    if name in ("grid_sampler", "group_norm") or arguments.get("training") is False:
        return {"input": 0, "grid": 0}, [0]
    if name == "scaled_dot_product_attention" and first.dim() > 2:
        named = ("query", "key", "value", "attn_mask")
        given = {each: arguments[each] for each in named if arguments.get(each) is not None}
        return {k: 0 for k, v in given.items() if (v.dim(), len(v)) == (first.dim(), len(first))}, [
            0
        ]
    if "batch_first" in arguments:
        axis = int(not arguments["batch_first"])
        return {"input": axis, "hx": 1}, [axis, 1, 1]
    return {}, []


def _split(parts: int, name: str, arguments: dict[str, Any], run: Run, taken: Any) -> Any:
    axes, result_axes = _batch_axes(name, arguments)
    lead = next(iter(arguments))
    if lead not in axes or (size := arguments[lead].size(axes[lead])) <= parts // 2:
        raise _DoesNotApply
    taken()
    each = -(-size // parts)

    def piece(start: int, key: str) -> Any:
        length = min(each, size - start)
        # cuDNN refuses a hidden state that is not contiguous.
        finish: Any = torch.Tensor.contiguous if key == "hx" else lambda x: x
        return _each(arguments[key], lambda x: finish(x.narrow(axes[key], start, length)))

    results = [
        run({key: piece(start, key) if key in axes else value for key, value in arguments.items()})
        for start in range(0, size, each)
    ]
    if isinstance(results[0], torch.Tensor):
        return torch.cat(results, result_axes[0])
    return tuple(torch.cat(pieces, axis) for pieces, axis in zip(zip(*results), result_axes))


_WAYS = {
    "contiguous": _contiguous,
    "channels_last": _channels_last,
    "float32": _float32,
    "math": _plain_attention,
}
