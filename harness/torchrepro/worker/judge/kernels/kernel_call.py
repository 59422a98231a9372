"""A custom kernel with copies of its arguments, which can be run again in many ways."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any

import torch

from torchrepro.worker.backend import flags, isolation
from torchrepro.worker.judge.compare import precision
from torchrepro.worker.judge.function_call import FunctionCall, floats_in
from torchrepro.worker.judge.kernels.sandbox import MARGIN_BYTES, Sandbox, filling
from torchrepro.worker.judge.subject import GRADIENT, Named
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.trees import map_leaves

UPSTREAM = "upstream"
"""With a floating-point result's number after it, it names that result's upstream gradient."""
_ALIGNMENT = 256


@dataclass(frozen=True)
class Run:
    results: dict[str, torch.Tensor]
    """Its outputs, the arguments that it is meant to write, and its gradients."""
    after: dict[str, torch.Tensor]
    """Its arguments and upstream gradients, as it left them."""
    declared: list[str]
    """The arguments whose version it raised, by which autograd knows of a write."""
    trespasses: list[str]
    """The tensors beside whose elements it wrote. Only a run with poisoned margins knows."""
    differentiable: tuple[int, ...]
    has_drawn: bool
    is_opaque: bool
    configurations: int
    coarsest: str
    """The coarsest format in which it may have rounded."""


@dataclass(frozen=True)
class KernelCall:
    call: FunctionCall
    """Its tensors are never given to the kernel, so they keep their values."""
    written: tuple[str, ...] = ()
    """The arguments that count among its results."""
    draws: Sequence[torch.Tensor] = ()
    """The states of torch's generators as the program made the call."""
    fresh: Named = field(default_factory=dict)
    """For an argument of a launch, the elements that nothing has written yet."""
    memories: Sequence[torch.Tensor] | None = None
    """The whole storages of a launch, whose sizes and strides are arguments of their own."""
    is_part: bool = False
    """Whether it has only the first and the last rows of a call that is too large to copy."""

    @property
    def is_launch(self) -> bool:
        return self.memories is not None

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        upstream = {f"{UPSTREAM}{place}": each for place, each in self.call.upstream.items()}
        return {**self.call.tensors, **upstream}

    def may_resize(self, size: int) -> bool:
        """Not if another argument may state that size, as the kernel would then run astray."""
        sizes = (each for each in self._leaves if type(each) in (int, torch.Size))
        is_stated = any(isinstance(e, torch.Size) or (e > 0 and not e % size) for e in sizes)
        return not (is_stated or self.has_records)

    @property
    def has_records(self) -> bool:
        """A dataclass among its arguments is passed on as it is, with any tensors that it holds."""
        return any(map(is_dataclass, self._leaves))

    @property
    def _leaves(self) -> list[Any]:
        found: list[Any] = []
        map_leaves(found.append, (self.call.args, dict(self.call.kwargs)))
        return found

    def with_upstream(self, upstream: Mapping[int, torch.Tensor]) -> KernelCall:
        """With none, only its forward pass is run."""
        return replace(self, call=replace(self.call, upstream=dict(upstream)))

    def run(
        self,
        values: Named | None = None,
        *,
        is_dense: bool = False,
        fresh: bool = False,
        margins: bool = False,
        choice: int | None = None,
    ) -> Run:
        """`values` replace some tensors' own. `fresh` and `margins` say what holds NaN."""
        given = self.tensors
        placed, guards = self._placed(values or {}, is_dense=is_dense, margins=margins)
        for name, is_fresh in self.fresh.items():
            placed[name].masked_fill_(is_fresh, filling(placed[name].dtype, fresh))
        sandbox = Sandbox(placed.values(), fresh=fresh, margins=margins, choice=choice)
        device, versions = self.call.device, {k: v._version for k, v in placed.items()}
        with contextlib.ExitStack() as undo:
            generators = [] if flags.are_generators_held() else isolation.generators(device)
            undo.enter_context(isolation.same_generators(device))
            for generator, state in zip(generators, self.draws):
                generator.set_state(state)
            has_drawn = undo.enter_context(isolation.same_generators(device))
            if self.call.differentiated:
                undo.enter_context(isolation.differentiating())
            results, ends = self._results({id(given[k]): v for k, v in placed.items()}, sandbox)
        guards.update({f"new tensor {at}": each for at, each in enumerate(sandbox.guards)})
        results.update({name: placed[name].detach() for name in self.written})
        dtypes = filter(precision.is_float, [*sandbox.dtypes, *(e.dtype for e in results.values())])
        formats = [*map(precision.of_dtype, dtypes), flags.matmul_format(device.type)]
        # Triton multiplies float32 values in TF32 unless it is told otherwise.
        formats += ["tf32"] if sandbox.is_opaque and device.type == "cuda" else []
        return Run(
            results,
            placed,
            [name for name, each in placed.items() if each._version != versions[name]],
            storages.touched(guards),
            ends,
            bool(has_drawn),
            sandbox.is_opaque,
            sandbox.configurations,
            precision.coarsest(formats),
        )

    def _results(
        self, placed: dict[int, torch.Tensor], sandbox: Sandbox
    ) -> tuple[dict[str, torch.Tensor], tuple[int, ...]]:
        call, leaves = self.call, {}
        for name in call.differentiated:
            key = id(call.tensors[name])
            own = placed[key]
            leaves[name] = own.new_zeros(()).expand(own.shape).requires_grad_()
            placed[key] = _Entry.apply(leaves[name], [own.detach()])
        copy = call.copy(lambda each: placed[id(each)])
        with sandbox.running():
            outputs = copy.forward()
            ends = {at: e for at, e in enumerate(floats_in(outputs)) if e.requires_grad}
            # A backward pass may use an output's memory for its own ends.
            results = {k: v.detach().clone() if copy.upstream else v for k, v in outputs.items()}
            if used := [at for at in copy.upstream if at in ends]:
                tops, upstream = [ends[at] for at in used], [copy.upstream[at] for at in used]
                found = torch.autograd.grad(tops, [*leaves.values()], upstream, allow_unused=True)
                for (name, leaf), each in zip(leaves.items(), found):
                    results[GRADIENT + name] = torch.zeros_like(leaf) if each is None else each
        return {name: each.detach() for name, each in results.items()}, tuple(ends)

    def _placed(
        self, values: Named, *, is_dense: bool, margins: bool
    ) -> tuple[dict[str, torch.Tensor], dict[str, storages.GuardBytes]]:
        """Copies with their strides and alignment, between margins. Those that share still do."""
        groups: dict[object, dict[str, torch.Tensor]] = {}
        for name, each in self.tensors.items():
            own = values.get(name, each)
            is_changed = name in values and not self.is_launch
            is_alike = (own.shape, own.dtype) == (each.shape, each.dtype)
            if is_dense or not is_alike or (is_changed and _is_expanded(each)):
                groups[name] = {name: torch.empty(own.shape, dtype=own.dtype, device="meta")}
            else:
                is_apart = name.startswith(UPSTREAM) or is_changed
                groups.setdefault(name if is_apart else storages.identity(each), {})[name] = each
        wholes = {storages.identity(each): each for each in self.memories or ()}
        given, guards = {**self.tensors, **values}, {}
        placed: dict[str, torch.Tensor] = {}
        for key, layouts in groups.items():
            sources = [given[name] for name in layouts]
            whole = [wholes[key]] if key in wholes else []
            views = _laid_out([*whole, *layouts.values()], [*whole, *sources], margins)
            placed.update(zip(layouts, views[len(whole) :]))
            if margins and any(each.numel() for each in views):
                guards[next(iter(layouts))] = storages.GuardBytes(views[:1] if whole else views)
        return placed, guards


def _laid_out(
    layouts: Sequence[torch.Tensor], values: Sequence[torch.Tensor], is_poison: bool
) -> list[torch.Tensor]:
    """A kernel that takes an expanded tensor for a dense one still stays inside this memory."""
    spans = [storages.span(each) for each in layouts]
    start = min(each.start for each in spans) // _ALIGNMENT * _ALIGNMENT - MARGIN_BYTES
    stop = max(max(s.stop, s.start + e.numel() * e.element_size()) for s, e in zip(spans, layouts))
    first = values[0]
    size = (stop + MARGIN_BYTES - start) // first.element_size()
    memory = storages.of(first.new_full((size,), filling(first.dtype, is_poison)))
    views = []
    for layout, own, span in zip(layouts, values, spans):
        offset = (span.start - start) // own.element_size()
        views.append(own.new_empty(0).set_(memory, offset, layout.shape, layout.stride()))
        distinct = tuple(slice(None) if each else slice(1) for each in layout.stride())
        views[-1][distinct].copy_(own[distinct])
    return views


def _is_expanded(tensor: torch.Tensor) -> bool:
    return any(size > 1 and not step for size, step in zip(tensor.shape, tensor.stride()))


class _Entry(torch.autograd.Function):
    """Gives a tensor a history and keeps its memory. No kernel may change a leaf in place."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor, held: list[torch.Tensor]) -> torch.Tensor:
        return held.pop()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None
