"""One sample's share of the operators that pack nested tensors, or pad them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional as F


def _padded(at: int, shape: torch.Size, x: torch.Tensor, padding: float, *_: Any, **__: Any) -> Any:
    widths = [width for own, size in zip(x.shape, shape) for width in (size - own, 0)]
    return F.pad(x, widths[::-1], value=padding)


def _listed(at: int, shape: torch.Size, tensors: Any, dtype: Any = None, *_: Any, **__: Any) -> Any:
    return tensors[at][None].to(dtype or tensors[at].dtype)


def _narrowed(
    at: int,
    shape: torch.Size,
    tensor: torch.Tensor,
    dim: int,
    start: Any,
    length: Any,
    *_: Any,
    **__: Any,
) -> Any:
    first, size = (int(e if isinstance(e, int) else e[at % len(e)]) for e in (start, length))
    return tensor[at : at + 1].narrow(dim, first, min(size, tensor.shape[dim] - first))


def _selected(at: int, shape: torch.Size, tensor: torch.Tensor, mask: torch.Tensor) -> Any:
    rows = (each.flatten(0, -2)[at] for each in (tensor, mask.expand_as(tensor)))
    return torch.masked_select(*rows)[None]


CONSTRUCTORS: dict[str, Callable[..., torch.Tensor]] = {
    "narrow": _narrowed,
    "masked_select": _selected,
}
"""Functions of `torch.nested` that are written in Python, and that no mode sees."""
FORMS: dict[str, Callable[..., torch.Tensor]] = {
    "to_padded_tensor": _padded,
    "nested_to_padded_tensor": _padded,
    "_nested_from_padded": lambda at, shape, x, *_: x[at : at + 1][tuple(map(slice, shape))],
    "_nested_tensor_from_tensor_list": _listed,
    "_nested_tensor_from_mask": lambda at, shape, x, mask, *_, **__: x[at][mask[at]][None],
}
"""Each takes the sample's number, the shape of its result, and then the call's own arguments."""
TAKE_APART = ("unbind", "__getitem__", "select", "chunk", "split", "detach", "lengths")
