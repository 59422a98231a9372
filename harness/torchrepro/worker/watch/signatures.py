"""What may lead a region to other calls than it made last time: its model, flags and arguments."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

_cpu_autocasts = (
    torch.is_autocast_cpu_enabled
    if torch.__version__ < "2.4"
    else lambda: torch.is_autocast_enabled("cpu")
)


class KnownModel:
    """What is kept of an outermost module."""

    def __init__(self, module: nn.Module, number: int) -> None:
        self.number = number
        self.names: dict[int, str] = {}
        self.refresh(module)

    def refresh(self, module: nn.Module) -> None:
        self.parameters = [weakref.ref(each) for each in module.parameters()]

    def state(self) -> Hashable:
        """This changes when layers are thawed, or the model is moved or cast."""
        alive = [each for each in (ref() for ref in self.parameters) if each is not None]
        kinds = [(each.dtype, each.device) for each in alive[:1]]
        return self.number, sum(each.requires_grad for each in alive), *kinds


def switches() -> Hashable:
    return (
        torch.is_grad_enabled(),
        torch.is_autocast_enabled(),
        _cpu_autocasts(),
        torch._C._get_cudnn_enabled(),
        torch._C._get_cudnn_benchmark(),
        torch._C._get_mkldnn_enabled(),
    )


def outline(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        if value.is_nested or value.layout != torch.strided:
            return value.dtype
        return value.shape, value.stride(), value.dtype, value.device, value.requires_grad
    if isinstance(value, dict):
        return tuple((key, outline(each)) for key, each in value.items())
    if isinstance(value, (tuple, list)):
        return tuple(map(outline, value))
    return value if value is None or isinstance(value, bool) else type(value).__name__
