"""What may lead code to other calls than it made last time: its model, flags and arguments.

Sizes are kept apart from the rest, since a run that differs only in a length is sampled.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

_OPTIONS = frozenset([str, torch.dtype, torch.device, torch.memory_format, torch.layout])
_LARGEST_OPTION = 4
"""A larger integer is taken for a size, and not for an axis, a stride or a mode."""
_DEEPEST = 4
_MOST_ATTRIBUTES = 16
_cpu_autocasts = (
    torch.is_autocast_cpu_enabled
    if torch.__version__ < "2.4"
    else lambda: torch.is_autocast_enabled("cpu")
)


class KnownModel:
    """What is kept of an outermost module. `swap_tensors` refuses a weakly held parameter."""

    def __init__(self, module: nn.Module, number: int) -> None:
        self.number = number
        self.module = weakref.ref(module)
        self.names: dict[int, str] = {}
        self.ran: set[int] = set()
        self._kinds: set[type] = {type(module)}
        self.refresh(module)

    def refresh(self, module: nn.Module) -> None:
        layers = [each for _, each in named_layers(module)]
        self.layers = [weakref.ref(each) for each in layers if _has_parameters(each)]
        self._idle = set(map(id, layers[1:])) - self.ran

    def is_new(self, layer: nn.Module) -> bool:
        """A layer that a forward makes anew each time is known by its class."""
        return id(layer) in self._idle or type(layer) not in self._kinds

    def note(self, layer: nn.Module) -> None:
        self._idle.discard(id(layer))
        self.ran.add(id(layer))
        self._kinds.add(type(layer))

    def state(self) -> Hashable:
        """This changes when layers are thawed, or the model is moved or cast."""
        refs = self.layers if torch.is_grad_enabled() else self.layers[:1]
        layers = [each for ref in refs if (each := ref()) is not None]
        alive = [p for each in layers for p in each._parameters.values() if p is not None]
        kinds = [(each.dtype, each.device) for each in alive[:1]]
        return self.number, sum([each.requires_grad for each in alive]), *kinds


def named_layers(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """As `named_modules`, which needs each to be hashable."""
    found, seen = [(type(model).__name__, model)], {id(model), id(None)}
    for path, layer in found:
        inner: Any = layer._modules
        for name, each in inner.items():
            if id(each) not in seen:
                seen.add(id(each))
                found.append((f"{path}.{name}", each))
    return found


def _has_parameters(layer: nn.Module) -> bool:
    return any(each is not None for each in layer._parameters.values())


def switches() -> Hashable:
    return (
        torch.is_grad_enabled(),
        torch.is_autocast_enabled(),
        _cpu_autocasts(),
        torch._C._get_cudnn_enabled(),
        torch._C._get_cudnn_benchmark(),
        torch._C._get_mkldnn_enabled(),
    )


def outline(value: Any, *, has_options: bool = False, depth: int = _DEEPEST) -> Any:
    """All but the sizes. Only a function of torch's `has_options`: a model's strings are data."""
    kind: Any = type(value)
    if isinstance(value, torch.Tensor):
        return _of_tensor(value)
    if value is None or kind is bool:
        return value
    if has_options and (kind in _OPTIONS or (kind is int and abs(value) <= _LARGEST_OPTION)):
        return value
    if depth and isinstance(value, (tuple, list, dict)):
        items = value.values() if isinstance(value, dict) else value
        found = [outline(each, has_options=has_options, depth=depth - 1) for each in items]
        # The length of a list, such as a batch of images or the pieces to join, is a size too.
        return frozenset(found) if kind is list else tuple(found)
    return kind


def _of_tensor(tensor: torch.Tensor) -> Hashable:
    if tensor.layout is not torch.strided or tensor.is_nested:
        return tensor.dtype, tensor.layout
    order: Hashable = tensor.dim()
    if not tensor.is_contiguous():
        strides = tensor.stride()
        order = (*sorted(range(len(strides)), key=strides.__getitem__), min(min(strides), 2))
    return tensor.dtype, order, tensor.is_cuda, tensor.requires_grad


def sizes(value: Any, *, with_numbers: bool, depth: int = _DEEPEST) -> tuple[int, ...]:
    """Of its tensors. In a list, or an object such as a cache, the first stands for all."""
    if isinstance(value, torch.Tensor):
        return () if value.is_nested else tuple(each for each in value.shape if type(each) is int)
    if type(value) is int:
        return (value,) if with_numbers else ()
    if not depth or value is None or isinstance(value, nn.Module):
        return ()
    if isinstance(value, (tuple, dict)):
        items = value.values() if isinstance(value, dict) else value
        return sum((sizes(e, with_numbers=with_numbers, depth=depth - 1) for e in items), ())
    # A class that makes up attributes is not asked for any.
    has_own = not isinstance(value, list) and type(value).__dictoffset__
    items = object.__getattribute__(value, "__dict__").values() if has_own else ()
    found = (
        sizes(each, with_numbers=False, depth=depth - 1)
        for each in itertools.islice(value if isinstance(value, list) else items, _MOST_ATTRIBUTES)
    )
    return next(filter(None, found), ())
