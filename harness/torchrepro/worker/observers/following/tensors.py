"""The tensors of a running program: finding them, and writing other values into them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torchrepro.worker.tensors import plain
from torchrepro.worker.tensors.trees import named_tensors

_DTYPES = {
    getattr(torch, name, None)
    for name in """float64 float32 float16 bfloat16 complex128 complex64 int64 int32 int16 int8
        uint8 bool""".split()  # noqa: SIM905
}


def is_plain(value: object) -> bool:
    """Whether it is a tensor whose values lie in memory of its own, in a usual dtype."""
    return isinstance(value, torch.Tensor) and plain.is_plain(value) and value.dtype in _DTYPES


def kind_of(tensor: torch.Tensor) -> str:
    """What one that is not plain is, in the plural."""
    return plain.why_not_plain(tensor) or f"{type(tensor).__name__} of {tensor.dtype}"


def named(value: Any, name: str) -> dict[str, torch.Tensor]:
    """The plain tensors in a value, through its lists and dicts."""
    return {k: v for k, v in named_tensors(name, value, "{}[{}]".format, 4) if is_plain(v)}


def of_arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    found: dict[str, torch.Tensor] = {}
    for name, value in (*enumerate(args, 1), *kwargs.items()):
        found.update(named(value, f"argument {name}"))
    return found


def memory(tensor: torch.Tensor) -> int:
    """What a tensor shares with its views."""
    return tensor.data_ptr() - tensor.storage_offset() * tensor.element_size()  # type: ignore[return-value]


def is_whole(tensor: torch.Tensor) -> bool:
    """Whether it shows all of its memory, rather than a part."""
    base = tensor._base
    return base is None or base.numel() <= tensor.numel()


def overwrite(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Unknown to autograd, so that what it saved for the backward pass changes too."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        target = tensor.data
        for axis, (size, stride) in enumerate(zip(tensor.shape, tensor.stride())):
            if size > 1 and not stride:
                target, values = target.narrow(axis, 0, 1), values.narrow(axis, 0, 1)
        target.copy_(values)
