"""The operators that some Python code has called, as a function that can be run again.

A tensor is noted as a view of its storage, so views, aliases and writes need no rules of their own.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from torchrepro.shared.operators.formats import HALVES
from torchrepro.shared.operators.traits import Kind
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.compare import precision
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.trees import map_leaves, map_tensors, tensors_in

Memory = Mapping[int, torch.Tensor]
"""Whole storages as flat tensors, by their slots."""


@dataclass(frozen=True)
class View:
    slot: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    is_conj: bool
    is_neg: bool

    def of(self, flat: torch.Tensor) -> torch.Tensor:
        if 0 in self.shape:  # It may be an `out`, which its operator resizes.
            return flat.new_empty(self.shape, dtype=self.dtype)
        flat = flat if flat.dtype == self.dtype else flat.view(self.dtype)
        own = flat.as_strided(self.shape, self.stride, self.offset)
        own = own.conj() if self.is_conj else own
        return torch._neg_view(own) if self.is_neg else own


@dataclass(frozen=True)
class Step:
    call: OpCall
    """With a `View` in the place of each tensor."""
    reads: tuple[View, ...]
    writes: frozenset[int]
    results: tuple[View | None, ...]
    """None for one that lies in an argument's memory."""

    @property
    def changes(self) -> set[int]:
        return {*self.writes, *(each.slot for each in self.results if each)}


class Tape:
    def __init__(self, keep: Callable[[int, torch.Tensor], None]) -> None:
        """`keep` is given each tensor that no recorded operator has made, with its slot."""
        self.steps: list[Step] = []
        self.drawn: set[int] = set()
        """The slots whose values depend on a random draw."""
        self.rounded: set[int] = set()
        self.formats: set[str] = set()
        self.narrowed: dict[int, list[tuple[str, int]]] = {}
        """The slots that a cast to 16 bits has filled, each with the stack that asked for it."""
        self.addresses: list[int] = []
        self._keep = keep
        self._slots: dict[int, int] = {}
        self._owners: list[Any] = []
        """A weak reference keeps a storage's identity from being used again."""

    @property
    def has_halves(self) -> bool:
        return not self.formats.isdisjoint(HALVES)

    def slot_of(self, tensor: torch.Tensor) -> int | None:
        return self._slots.get(storages.identity(tensor))

    def storage(self, slot: int) -> Any:
        """None once nothing else holds it."""
        return torch.UntypedStorage._new_with_weak_ptr(self._owners[slot].cdata)

    def view(self, tensor: torch.Tensor) -> View:
        slot = self.slot_of(tensor)
        if slot is None:
            self._keep(slot := self._new_slot(tensor), tensor)
        layout = (tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))
        return View(slot, tensor.dtype, *layout, tensor.is_conj(), tensor.is_neg())

    def record(self, call: OpCall, run: Callable[[], Any]) -> Any:
        if has_tag(call, "inplace_view") and call.kind is not Kind.RANDOM:
            return run()
        noted = call.mapped(self.view)
        if call.arguments.get("non_blocking"):  # The tape lacks the wait that follows.
            noted = noted.changed({"non_blocking": False})
        reads = tuple(map(self.view, call.tensors))
        writes = frozenset(self.view(each).slot for each in call.written)
        resized = [each for each in call.written if not each.numel()]
        result = run()
        made: list[View | None] = []
        for each in tensors_in(result):
            is_new = self.slot_of(each) is None or any(each is empty for empty in resized)
            if is_new:
                self._new_slot(each)
            made.append(self.view(each) if is_new else None)
        self.steps.append(step := Step(noted, reads, writes, tuple(made)))
        self._follow(step, call, tensors_in(result) or call.written)
        return result

    def _new_slot(self, tensor: torch.Tensor) -> int:
        slot = self._slots[storages.identity(tensor)] = len(self._owners)
        self.addresses.append(storages.of(tensor).data_ptr())
        self._owners.append(StorageWeakRef(storages.of(tensor)))
        return slot

    def _follow(self, step: Step, call: OpCall, results: list[torch.Tensor]) -> None:
        read = {each.slot for each in step.reads}
        formats = {precision.of_dtype(e.dtype) for e in results if precision.is_float(e.dtype)}
        if call.kind is Kind.RANDOM or call.draws_dropout or read & self.drawn:
            self.drawn |= step.changes
        rounds = formats and call.kind not in (Kind.CONSTANT, Kind.MOVE)
        if rounds or read & self.rounded:
            self.rounded |= step.changes
            self.formats |= formats
        for slot in step.writes:
            self.narrowed.pop(slot, None)
        is_cast = call.kind is Kind.CAST and len(read) == 1 and not step.writes
        if is_cast and formats & set(HALVES) and _is_wide(step.reads[0].dtype):
            self.narrowed[min(step.changes)] = _stack()

    def needs(self, wanted: Collection[View], until: int) -> tuple[list[Step], set[int]]:
        """The steps before `until` that lead to `wanted`, and the slots that they read."""
        live, steps = {each.slot for each in wanted}, []
        for step in reversed(self.steps[:until]):
            if step.changes & live:
                steps.append(step)
                live.difference_update(each.slot for each in step.results if each)
                live.update(each.slot for each in step.reads)
        return steps[::-1], live

    def fed_only_by(self, unused: set[int], used: set[int]) -> frozenset[int]:
        """The ids of the steps that autograd skips if only the `used` gradients are given."""
        idle = set()
        for step in self.steps if unused else ():
            read = {each.slot for each in step.reads}
            if read & used:
                used, unused = used | step.changes, unused - step.changes
            elif read & unused:
                unused = unused | step.changes
                idle.add(id(step))
        return frozenset(idle)

    def undoes_a_cast(self, step: Step) -> int | None:
        """The slot of a cast to 16 bits that it reads, if its own results are wide again."""
        is_wide = step.results and all(each and _is_wide(each.dtype) for each in step.results)
        return next((e.slot for e in step.reads if is_wide and e.slot in self.narrowed), None)

    def undone_cast(self) -> list[tuple[str, int]]:
        """The stack of the first such cast."""
        slots = (self.undoes_a_cast(each) for each in self.steps)
        return next((self.narrowed[each] for each in slots if each is not None), [])

    def play(
        self,
        memory: Memory,
        wanted: Mapping[str, View],
        until: int = sys.maxsize,
        *,
        idle: Collection[int] = (),
        filling: int = 0,
        drops_casts: bool = False,
    ) -> dict[str, torch.Tensor]:
        """`memory` is left as it is. `filling` is what `empty` and its like give."""
        steps, _ = self.needs(wanted.values(), until)
        written = {slot for step in steps for slot in step.writes}
        held = {slot: e.clone() if slot in written else e for slot, e in memory.items()}
        last = {each.slot: step for step in steps for each in step.reads}
        kept = {each.slot for each in wanted.values()}
        uncast: dict[int, torch.Tensor] = {}

        def viewed(value: Any, is_uncast: bool) -> Any:
            if not isinstance(value, View):
                return value
            if is_uncast and value.slot in uncast:
                return uncast[value.slot].as_strided(value.shape, value.stride, value.offset)
            return value.of(held[value.slot])

        for step in steps:
            is_uncast = drops_casts and self.undoes_a_cast(step) is not None
            given = map_leaves(lambda e: viewed(e, is_uncast), step.call.arguments)  # noqa: B023
            call = step.call.changed(given)
            result = call.run()
            if call.traits.is_uninitialised:
                result = map_tensors(lambda each: each.fill_(filling), result)
            if id(step) in idle:  # Its zeros may have met an infinity.
                result = map_tensors(torch.Tensor.zero_, result)
            for view, each in zip(step.results, tensors_in(result)):
                if view:
                    held[view.slot] = _laid_out(each, view)
                if view and drops_casts and view.slot in self.narrowed:
                    uncast[view.slot] = _laid_out(call.tensors[0].to(each.device, copy=True), view)
            for slot in {each.slot for each in step.reads if last[each.slot] is step} - kept:
                del held[slot]
                uncast.pop(slot, None)
        return {name: view.of(held[view.slot]) for name, view in wanted.items()}


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """Its whole storage, with no copy."""
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storages.of(tensor))


def has_tag(call: OpCall, name: str) -> bool:
    return getattr(torch.Tag, name) in call.operator.function.tags


def _laid_out(result: torch.Tensor, view: View) -> torch.Tensor:
    """Flat memory in which `view` finds the result. Another kernel may choose other strides."""
    if tuple(result.shape) != view.shape:  # A workspace, whose size each kernel chooses.
        return result.new_zeros(0)
    count = view.offset + 1 + sum((n - 1) * step for n, step in zip(view.shape, view.stride))
    count = count if result.numel() else 0
    if (result.stride(), result.storage_offset()) == (view.stride, view.offset):
        return result.as_strided((count,), (1,), 0)
    memory = result.new_zeros(count)
    memory.as_strided(view.shape, view.stride, view.offset).copy_(result)
    return memory


def _is_wide(dtype: torch.dtype) -> bool:
    return dtype in (torch.float32, torch.float64)


def _stack() -> list[tuple[str, int]]:
    frame: Any = sys._getframe()
    lines = []
    while frame := frame.f_back:
        lines.append((frame.f_code.co_filename, frame.f_lineno))
    return lines
