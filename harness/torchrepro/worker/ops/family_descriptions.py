"""Describing a live call as a `Call`, which holds no tensor's values."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Mapping
from typing import Any

import torch

from torchrepro.shared.calls.description import ALIGNMENT, Call, Flags, Layout, Site
from torchrepro.worker.backend import flags
from torchrepro.worker.ops.arguments import NotRecordable as NotRecordable
from torchrepro.worker.ops.interception import LiveCall
from torchrepro.worker.tensors.trees import tensors_in

_LENGTHS = ("input_lengths", "target_lengths")
_NEVER_NUMBERS = (*_LENGTHS, "input", "weight", "bias", "g", "attn_mask")
_functorch: Any = getattr(torch._C, "_functorch", None)
_is_transformed = getattr(_functorch, "is_functorch_wrapped_tensor", lambda _: False)
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def key(value: Any) -> Any:
    """Equal for arguments that a backend cannot tell apart. Of an offset, only alignment counts."""
    if isinstance(value, torch.Tensor):
        if type(value) not in _PLAIN and torch._C._dispatch_keys(value).has(
            torch._C.DispatchKey.Python
        ):
            raise NotRecordable("traced or wrapped tensors")
        if value.is_nested or value.layout is not torch.strided or value.is_quantized:
            raise NotRecordable("nested, sparse or quantized tensors")
        if _is_transformed(value):
            raise NotRecordable("tensors under torch.func")
        offset = value.storage_offset() % ALIGNMENT
        return (value.shape, value.stride(), offset, value.dtype, value.device, value.requires_grad)
    if isinstance(value, (tuple, list)):
        return tuple(map(key, value))
    return value


def call_key(name: str, arguments: Mapping[str, Any]) -> tuple[Any, ...]:
    if name == "ctc_loss":
        arguments = _without_lengths(arguments)
    elif arguments.get("momentum") is not None:  # A cumulative average has a new one each step.
        arguments = {**arguments, "momentum": None}
    return (name, *arguments, *map(key, arguments.values()))


def describe(call: LiveCall, device: str, in_force: Flags, site: Site) -> Call:
    name, arguments = call.name, call.arguments
    if name == "ctc_loss":
        arguments = _without_lengths(arguments)
    tensors, others = {}, {}
    for parameter, value in arguments.items():
        # torch takes a tensor with no axes wherever it takes a number.
        if any(each.dim() or parameter in _NEVER_NUMBERS for each in tensors_in(value)):
            tensors.update({k: layout(v) for k, v in named_tensors({parameter: value}).items()})
        else:
            others[parameter] = _plain(value)
    if name == "_native_multi_head_attention":
        others["self_attention"] = arguments["query"] is arguments["key"] is arguments["value"]
    return Call(name, device, tensors, others, in_force, site)


def named_tensors(arguments: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Those in a sequence are numbered, as `hx0` and `hx1`."""
    return {
        name if tensor is value else f"{name}{index}": tensor
        for name, value in arguments.items()
        for index, tensor in enumerate(tensors_in(value))
    }


def layout(tensor: torch.Tensor) -> Layout:
    return Layout(
        tuple(tensor.shape),
        tensor.stride(),
        int(tensor.storage_offset()),
        str(tensor.dtype).removeprefix("torch."),
        tensor.device.type,
        tensor.requires_grad,
    )


def call_flags(name: str, device: str) -> Flags:
    attends = name == "scaled_dot_product_attention"
    return Flags(
        torch.is_grad_enabled(),
        flags.autocast(device),
        torch.are_deterministic_algorithms_enabled()
        and not torch.is_deterministic_algorithms_warn_only_enabled(),
        flags.attention_turned_off() if attends else (),
        **flags.in_force(device),
    )


def _without_lengths(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Lengths are data. Only whether every input is whole is kept, as that chooses cuDNN."""
    frames = len(arguments["log_probs"])
    whole = bool((torch.as_tensor(arguments["input_lengths"]) == frames).all())
    lists = {name: None for name in _LENGTHS if not isinstance(arguments[name], torch.Tensor)}
    return {**arguments, **lists, "whole_inputs": whole}


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, (bool, str)):
        return value
    if isinstance(value, torch.Tensor):
        return value.item()
    if isinstance(value, (tuple, list)):
        return [_plain(each) for each in value]
    if isinstance(value, numbers.Integral):
        return operator.index(value)
    if isinstance(value, numbers.Real):
        return float(value)
    raise NotRecordable(f"an argument of type {type(value).__name__}")
