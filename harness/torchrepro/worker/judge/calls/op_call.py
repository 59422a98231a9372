"""A call of an operator by argument names, with its traits from the table and from its schema."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from torchrepro.shared.operators import names
from torchrepro.shared.operators.table import traits_of
from torchrepro.shared.operators.traits import Family, Kind, Traits
from torchrepro.worker.judge.compare import precision
from torchrepro.worker.tensors.trees import map_tensors, tensors_in

_MOST_TERMS = 1 << 18
"""A sound kernel splits a longer sum, so that its error grows no further."""


@dataclass(frozen=True)
class Operator:
    function: Any
    name: str
    """Without what marks an in-place or a foreach form, and with any namespace but aten's."""
    traits: Traits
    parameters: tuple[str, ...]
    written: tuple[str, ...]
    outs: tuple[str, ...]
    """Those of `written` that only take its results."""
    is_foreach: bool
    is_aten: bool

    @property
    def kind(self) -> Kind:
        return self.traits.kind

    @property
    def overload_name(self) -> str:
        """As the dispatcher knows it, such as `aten::add.Tensor`."""
        schema = self.function._schema
        return str(schema.name + (f".{schema.overload_name}" if schema.overload_name else ""))

    def has_kernel(self, key: str) -> bool:
        has, name = torch._C._dispatch_has_kernel_for_dispatch_key, self.overload_name
        return torch._C._dispatch_has_kernel(name) and has(name, key)


@functools.cache
def describe(function: Any) -> Operator:
    schema = function._schema
    namespace, full = names.split(schema.name)
    traits, is_aten = traits_of(schema.name), namespace == "aten"
    parameters = tuple(each.name for each in schema.arguments)
    written = tuple(a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write)
    tags = {str(tag).rpartition(".")[2] for tag in getattr(function, "tags", ())}
    kind, is_foreach = traits.kind, is_aten and full.startswith(names.FOREACH)
    if not written and any(each.alias_info for each in schema.returns):
        kind = Kind.VIEW
    # torch gives this tag to its fused kernels too, which draw nothing unless they have dropout.
    elif "generator" in parameters or ("nondeterministic_seeded" in tags and not is_aten):
        kind = Kind.RANDOM
    is_pointwise = "pointwise" in tags or kind in (Kind.BASIC, Kind.FUNCTION)
    is_pointwise |= is_foreach and kind is Kind.MOVE and not traits.picks
    traits = replace(traits, kind=kind, is_pointwise=is_pointwise or traits.is_pointwise)
    name = names.base(full) if is_aten else schema.name
    outs = tuple(e.name for e in schema.arguments if e.kwarg_only and e.name in written)
    return Operator(function, name, traits, parameters, written, outs, is_foreach, is_aten)


@dataclass(frozen=True)
class OpCall:
    """An operator with live arguments, as a dispatch mode meets it."""

    operator: Operator
    arguments: dict[str, Any]
    positional: int

    @classmethod
    def bind(cls, function: Any, args: Any, kwargs: Any) -> OpCall:
        operator = describe(function)
        return cls(operator, {**dict(zip(operator.parameters, args)), **(kwargs or {})}, len(args))

    def run(self, function: Any = None) -> Any:
        items = list(self.arguments.items())
        leading = (value for _, value in items[: self.positional])
        return (function or self.operator.function)(*leading, **dict(items[self.positional :]))

    def given(self, name: str) -> Any:
        """An argument, or its default if it was left out. None if the operator has no such one."""
        if name in self.arguments:
            return self.arguments[name]
        schema = self.operator.function._schema
        return next((each.default_value for each in schema.arguments if each.name == name), None)

    def changed(self, changes: dict[str, Any]) -> OpCall:
        return replace(self, arguments={**self.arguments, **changes})

    def mapped(self, change: Callable[[torch.Tensor], Any]) -> OpCall:
        return replace(
            self, arguments={k: map_tensors(change, v) for k, v in self.arguments.items()}
        )

    @property
    def name(self) -> str:
        return self.operator.name

    @property
    def traits(self) -> Traits:
        return self.operator.traits

    @property
    def kind(self) -> Kind:
        traits, given = self.operator.traits, self.arguments
        if traits.kind is Kind.RANDOM and self.given("training") is False:
            return Kind.BASIC
        if traits.stores_by_index and not (given.get("accumulate") or given.get("reduce")):
            return Kind.MOVE
        return traits.kind

    @property
    def draws_dropout(self) -> bool:
        """Whether it makes a dropout mask, or its forward pass did, and shows it to no one."""
        chance = self.arguments.get("dropout_p") or self.arguments.get("dropout")
        if self.traits.dropout:
            chance = self.arguments.get(self.traits.dropout[1])
        return bool(chance and self.arguments.get("train", True))

    @property
    def tensors(self) -> list[torch.Tensor]:
        return tensors_in(list(self.arguments.values()))

    @property
    def device(self) -> torch.device:
        """Where it puts its results."""
        devices = (each.device for each in self.tensors if each.device.type != "cpu")
        return torch.device(self.arguments.get("device") or next(devices, "cpu"))

    @property
    def floats(self) -> list[torch.Tensor]:
        return [each for each in self.tensors if precision.is_float(each.dtype)]

    @property
    def written_names(self) -> tuple[str, ...]:
        if self.traits.updates_statistics and self.arguments.get("training", True):
            return (*self.operator.written, "running_mean", "running_var")
        return self.operator.written

    @property
    def written(self) -> list[torch.Tensor]:
        return tensors_in([self.arguments.get(name) for name in self.written_names])

    def terms(self, results: list[torch.Tensor]) -> float:
        """About how many terms are summed for one element of a result."""
        sizes = [each.numel() for each in results if each.numel()] or [1]
        family = self.traits.family
        if family is Family.MATRIX:
            return self.tensors[-1].shape[-2]
        if family is Family.CONVOLUTION:
            return min(self.multiplications(results) / min(sizes[:2]), _MOST_TERMS)
        if family is Family.RESAMPLING:
            # A position is rounded too, which costs as many roundings as the axis is long.
            return (2 * max(max(e.shape[2:], default=1) for e in (*self.tensors, *results))) ** 2
        if family in (Family.SOFTMAX, Family.SCAN) and self.arguments.get("dim") is not None:
            first = self.tensors[0]
            return first.shape[self.arguments["dim"]] if first.dim() else 1
        largest = max((each.numel() for each in self.tensors), default=1)
        return min(largest if self.operator.is_foreach else largest / min(sizes), _MOST_TERMS)

    def multiplications(self, results: list[torch.Tensor]) -> int:
        """How many a matrix product or a convolution makes; 0 for any other operator."""
        if self.traits.family is Family.MATRIX:
            return results[0].numel() * self.tensors[-1].shape[-2]
        if self.traits.family is not Family.CONVOLUTION:
            return 0
        given = self.arguments
        output = given["grad_output"] if "grad_output" in given else results[0]
        positions: int = (given["input"] if given.get("transposed") else output).numel()
        return positions * math.prod(given["weight"].shape[1:])
