"""The usual workarounds, applied to a case's operator calls without editing the case."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from torchrepro.shared.calls.description import Workaround
from torchrepro.worker.backend import flags
from torchrepro.worker.cases import loading
from torchrepro.worker.cases.spec import SPEC_ATTRIBUTE, CaseFunction, Step
from torchrepro.worker.ops import family_descriptions as descriptions
from torchrepro.worker.ops import interception
from torchrepro.worker.ops.interception import LiveCall
from torchrepro.worker.tensors.trees import tensors_in

Change = Callable[[torch.Tensor], torch.Tensor]

_NARROW = (torch.float16, torch.bfloat16)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_PARTS = {Workaround.TWO_PARTS: 2, Workaround.SIXTEEN_PARTS: 16}


def wrap_case(path: str, name: str, module: str, workaround: str, marker: str) -> CaseFunction:
    """The case `name` of `path`, as a case of `module` whose step uses the workaround."""
    spec = loading.load(path)[name]
    handler = CallChanger(Workaround(workaround), Path(marker))

    @functools.wraps(spec.function)
    def case(make: Any, **arguments: Any) -> Step:
        step = spec.function(make, **arguments)
        return step if make.is_reference else interception.intercepted(handler)(step)

    case.__module__ = module
    setattr(case, SPEC_ATTRIBUTE, dataclasses.replace(spec, function=case))
    return case


class CallChanger:
    """Applies a workaround to each call that it fits, and creates `marker` if it ever does."""

    def __init__(self, workaround: Workaround, marker: Path) -> None:
        self._workaround = workaround
        self._mark = functools.cache(marker.touch)  # A file outlives a crash of the call.

    def __call__(self, call: LiveCall) -> Any:
        if self._workaround in _PARTS:
            return self._in_parts(call, _PARTS[self._workaround])
        if self._workaround is Workaround.FLOAT32:
            return self._in_float32(call)
        if self._workaround is Workaround.CONTIGUOUS:
            return self._dense(call, channels_last=False)
        if self._workaround is Workaround.CHANNELS_LAST:
            is_spatial = re.search("conv|pool|(batch|group|instance)_norm", call.name)
            if is_spatial and call.arguments["input"].dim() in _CHANNELS_LAST:
                return self._dense(call, channels_last=True)
        elif call.name == "scaled_dot_product_attention":
            self._mark()
            with flags.math_attention():
                return call.run()
        return call.run()

    def _dense(self, call: LiveCall, *, channels_last: bool) -> Any:
        formats = _CHANNELS_LAST if channels_last else {}

        def copy(tensor: Any) -> Any:
            if tensor is None or tensor.is_nested or tensor.layout is not torch.strided:
                return tensor
            layout = descriptions.layout(tensor)
            dense = layout.dense_strides(channels_last=tensor.dim() in formats)
            if layout.strides == dense and layout.is_aligned:
                return tensor
            self._mark()
            return tensor.clone(memory_format=formats.get(tensor.dim(), torch.contiguous_format))

        # A recurrent layer's weights are views of one buffer by design.
        result = _run_changed(call, copy, but="params")
        for output in tensors_in(result):
            if output.requires_grad:
                output.register_hook(copy)
        return result

    def _in_float32(self, call: LiveCall) -> Any:
        tensors = list(descriptions.named_tensors(call.arguments).values())
        device = tensors[0].device.type
        if not flags.autocast(device) and not any(each.dtype in _NARROW for each in tensors):
            return call.run()
        self._mark()
        with torch.autocast(device, enabled=False):
            result = _run_changed(call, lambda x: x.float() if x.dtype in _NARROW else x)
        return _each(result, lambda y: y.to(tensors[0].dtype) if y.is_floating_point() else y)

    def _in_parts(self, call: LiveCall, parts: int) -> Any:
        arguments = call.arguments
        axes, result_axes = _batch_axes(call.name, arguments)
        lead = next(iter(arguments))
        if lead not in axes or (size := arguments[lead].size(axes[lead])) <= parts // 2:
            return call.run()
        self._mark()
        each = -(-size // parts)

        def piece(start: int, key: str) -> Any:
            length = min(each, size - start)
            # cuDNN refuses a hidden state that is not contiguous.
            finish: Any = torch.Tensor.contiguous if key == "hx" else lambda x: x
            return _each(arguments[key], lambda x: finish(x.narrow(axes[key], start, length)))

        results = [
            call.run({key: piece(start, key) for key in axes if key in arguments})
            for start in range(0, size, each)
        ]
        if isinstance(results[0], torch.Tensor):
            return torch.cat(results, result_axes[0])
        return tuple(torch.cat(pieces, axis) for pieces, axis in zip(zip(*results), result_axes))


def _each(value: Any, change: Change) -> Any:
    if isinstance(value, (tuple, list)) and tensors_in(value):
        return tuple(_each(item, change) for item in value)
    return change(value) if isinstance(value, torch.Tensor) else value


def _run_changed(call: LiveCall, change: Change, but: str | None = None) -> Any:
    changed = {name: _each(value, change) for name, value in call.arguments.items() if name != but}
    result = call.run(changed)
    for name in ("running_mean", "running_var"):  # The call updates these in place.
        if changed.get(name) is not call.arguments.get(name):
            call.arguments[name].data.copy_(changed[name])
    return result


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
