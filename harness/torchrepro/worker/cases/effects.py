"""What a function does besides returning values: the arguments it changes, and what aliases."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from torchrepro.worker.tensors.plain import is_plain
from torchrepro.worker.tensors.trees import named_tensors

_MOST_CALLS = 16
_MOST_COPIED = 1 << 22


@dataclass(frozen=True)
class Effects:
    """Of one call. Its inputs are the arguments, and a module's parameters and buffers."""

    before: dict[str, torch.Tensor]
    after: dict[str, torch.Tensor]
    shares_memory: dict[tuple[str, str], bool]
    """For each result, with each input and each earlier result."""


class EffectRecorder:
    def __init__(self) -> None:
        self.calls: list[Effects] = []
        self.is_on = True

    def watching(self, function: Any, **_: Any) -> Any:
        """As `Make.compiler`, for a run that compiles nothing."""
        return in_place_of(
            function, lambda *args, **kwargs: self.call(function, function, args, kwargs)
        )

    def call(self, function: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """`run` is `function`, or its compiled form."""
        if not self.is_on or len(self.calls) >= _MOST_CALLS:
            return run(*args, **kwargs)
        inputs = dict(_tensors("argument", args)) | dict(_tensors("argument", kwargs))
        if isinstance(function, nn.Module):
            inputs.update(_tensors("module", dict(function.named_buffers())))
            inputs.update(_tensors("module", dict(function.named_parameters())))
        before = _copies(inputs)
        self.is_on = False  # A compiled function that another one calls is only traced.
        try:
            returned = run(*args, **kwargs)
        finally:
            self.is_on = True
        results = dict(_tensors("result", returned))
        extents = {name: _extent(each) for name, each in {**inputs, **results}.items()}
        shares = {
            (later, earlier): _overlap(extents[later], extents[earlier])
            for earlier, later in itertools.combinations(extents, 2)
            if later in results
        }
        self.calls.append(Effects(before, _copies(inputs), shares))
        return returned


def in_place_of(function: Any, call: Callable[..., Any]) -> Any:
    """`call`, looking like `function`. A module keeps its state, and its parameters' names."""
    if not isinstance(function, nn.Module):
        return functools.update_wrapper(call, function, updated=())

    def method(_: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)

    kind = type(function)
    twin: Any = object.__new__(
        type(kind.__name__, (kind,), {"__call__": method, "forward": method})
    )
    object.__setattr__(twin, "__dict__", vars(function))
    return twin


def _tensors(name: str, value: object) -> Iterator[tuple[str, torch.Tensor]]:
    """The plain tensors in it: only they have memory of their own to read."""
    return (each for each in named_tensors(name, value, "{}_{}".format) if is_plain(each[1]))


def _copies(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    totals = itertools.accumulate(each.numel() for each in tensors.values())
    return {
        name: each.detach().clone()
        for (name, each), total in zip(tensors.items(), totals)
        if total <= _MOST_COPIED
    }


def _extent(tensor: torch.Tensor) -> range:
    """The addresses from its first byte to its last."""
    if not tensor.numel():
        return range(0)
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())


def _overlap(one: range, other: range) -> bool:
    return max(one.start, other.start) < min(one.stop, other.stop)
