"""Making a described call again, with exactly its layouts."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from torchrepro.shared.calls import expressions, input_domains
from torchrepro.shared.calls.description import Call, Layout
from torchrepro.worker.backend import flags
from torchrepro.worker.cases.make import Make
from torchrepro.worker.judge.calls import operator_results
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.function_call import FunctionCall
from torchrepro.worker.ops import functions
from torchrepro.worker.tensors import storages

_MARGIN = 256
"""In elements, so that a margin leaves alignment as it is."""


@dataclass(frozen=True)
class RebuiltCall:
    call: Call
    live: FunctionCall
    _guards: Mapping[str, storages.GuardBytes]

    @property
    def is_one_operator(self) -> bool:
        call = self.call
        if call.order or call.compiled or call.reference or call.flags.autocast:
            return False
        return functions.is_overload(self.live.function) and not functions.is_composite(
            self.live.function
        )

    @contextlib.contextmanager
    def flags(self) -> Iterator[None]:
        with flags.as_in_a_call(self.call.flags, self.call.device):
            yield

    def run(self) -> dict[str, torch.Tensor]:
        """Its specified results, the arguments that it changed, and gradients as `grad_NAME`."""
        with self.flags():
            if self.is_one_operator:
                call = OpCall.bind(self.live.function, self.live.args, self.live.kwargs)
                return operator_results.flat(operator_results.named(call, call.run()))
            before = {name: each.detach().clone() for name, each in self.live.tensors.items()}
            results = self.live.run()
        changed = {
            name: self.live.tensors[name] for name in storages.unequal(self.live.tensors, before)
        }
        return {name: each.detach() for name, each in {**changed, **results}.items()}

    def values(self) -> dict[str, torch.Tensor]:
        """As `rebuild` takes them."""
        found, draw = dict(self.live.tensors), self.live.draw_upstream
        assert draw
        for place, each in self.call.gradients.items():
            result = torch.empty(each.shape, dtype=getattr(torch, each.dtype), device=each.device)
            found[f"upstream{place}"] = draw(int(place), result)
        return found

    def margins_touched(self) -> list[str]:
        """The tensors beside whose elements something was written."""
        layouts = self.call.tensors
        kept = [
            name for name, each in self.live.tensors.items() if each.shape == layouts[name].shape
        ]
        return storages.touched({k: v for k, v in self._guards.items() if k in kept})


def rebuild(
    call: Call,
    *,
    seed: int = 0,
    values: Mapping[str, torch.Tensor] | None = None,
    margins: bool = False,
) -> RebuiltCall:
    """`values` may also hold upstream gradients, as `upstream0` and so on."""
    make, given = Make(seed=seed), values or {}
    buffers: dict[Any, torch.Tensor] = {}
    tensors, groups = {}, {}
    for name, layout in call.tensors.items():
        own = given[name] if name in given else _drawn(make, call, name)
        key = name if layout.storage is None else layout.storage
        if key not in buffers:
            groups[key] = [n for n, e in call.tensors.items() if n == name or e.storage == key]
            size = max(call.tensors[n].offset + call.tensors[n].span for n in groups[key])
            buffers[key] = _buffer(size, layout, margins)
        tensors[name] = _view(buffers[key], own, layout, margins)

    def upstream(place: int, result: torch.Tensor) -> torch.Tensor:
        own = given.get(f"upstream{place}")
        own = Make(seed=seed + place).cotangent(result) if own is None else own.to(result)
        layout = call.gradients.get(str(place))
        if layout is None or layout.shape != tuple(result.shape):
            return own
        dtype = str(result.dtype).removeprefix("torch.")
        return laid_out(
            own, replace(layout, dtype=dtype, device=result.device.type), margins=margins
        )

    decoded = _arguments(call, tensors)
    function = (
        functions.defined_by(call.source) if call.source else functions.resolve(call.operator)
    )
    wanted = tuple(name for name, each in call.tensors.items() if each.requires_grad)
    live = FunctionCall(
        function,
        tuple(value for _, value in decoded[: call.positional]),
        dict(decoded[call.positional :]),
        tensors,
        call.flags.autocast,
        wanted if call.order else (),
        call.is_in_place,
        upstream,
    )
    watched = groups.values() if margins else ()
    around = {names[0]: storages.GuardBytes([tensors[n] for n in names]) for names in watched}
    return RebuiltCall(call, live, around)


def laid_out(values: torch.Tensor, layout: Layout, *, margins: bool = False) -> torch.Tensor:
    return _view(_buffer(layout.offset + layout.span, layout, margins), values, layout, margins)


def _drawn(make: Make, call: Call, name: str) -> torch.Tensor:
    """Dense values on the host."""
    layout = call.tensors[name]
    sizes = [str(each) for each in layout.shape]
    code = expressions.drawn(input_domains.of(call, name), layout, "make", sizes)
    values: torch.Tensor = eval(code, {"torch": torch, "make": make})
    return values.to(getattr(torch, layout.dtype))


def _arguments(call: Call, tensors: Mapping[str, torch.Tensor]) -> list[tuple[str, Any]]:
    variables = {name: f"tensors[{name!r}]" for name in tensors}
    code = expressions.argument(list(call.arguments.values()), variables, call.device)
    values = eval(code, {"torch": torch, "make": Make(device=call.device), "tensors": tensors})
    return list(zip(call.arguments, values))


def _buffer(size: int, layout: Layout, margins: bool) -> torch.Tensor:
    """A kernel that reads beside its input shows only if the memory there holds NaN."""
    dtype = getattr(torch, layout.dtype)
    size += 2 * _MARGIN if margins else 0
    filling = math.nan if layout.is_float else 0 if layout.dtype == "bool" else 1
    return torch.full((size,), filling, device=layout.device, dtype=dtype)


def _view(
    buffer: torch.Tensor, values: torch.Tensor, layout: Layout, margins: bool
) -> torch.Tensor:
    offset = layout.offset + (_MARGIN if margins else 0)
    # A tensor of its own, and no view: autograd and the compiler treat those differently.
    view = buffer.new_empty(0).set_(storages.of(buffer), offset, layout.shape, layout.strides)
    first = tuple(slice(None) if stride else slice(1) for stride in layout.strides)
    # A copy to the GPU takes the host's values at once, so there is no need to wait for it.
    view[first].copy_(values.detach()[first].to(view, non_blocking=view.is_cuda))
    return view
