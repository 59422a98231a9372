"""Holding samples of a CUDA graph's replays against the operators of its capture, run eagerly.

The eager run takes each weight from its layer as that is now, so a stale one shows.
"""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from torchrepro.shared.calls.judgements import Judgement, unchecked
from torchrepro.shared.calls.kernels import Relation
from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.logs.check_log import Level
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.shared.operators.traits import Kind
from torchrepro.worker.backend import flags
from torchrepro.worker.judge.calls.op_call import OpCall, describe
from torchrepro.worker.judge.references import placing
from torchrepro.worker.judge.sources import tape
from torchrepro.worker.judge.sources.tape import Tape, View
from torchrepro.worker.observers.checker.compiled.pacing import Account, Pacer
from torchrepro.worker.observers.checker.examining import Examiner
from torchrepro.worker.observers.checker.registry import CallRegistry
from torchrepro.worker.ops import judging, tapes
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.plain import is_plain
from torchrepro.worker.watch.cuda_graphs import NAME
from torchrepro.worker.watch.observer import Capture, LiveCall, Observer, Proceed
from torchrepro.worker.watch.watch import Watch

__tracebackhide__ = True

_LOOKED_AT = 4
"""So many inputs are looked at in each replay, to see whether one has gone."""


@dataclass
class _Input:
    """A storage that is older than the capture. Holding it would hide that it was freed."""

    name: str
    view: View
    device: torch.device
    address: int
    size: int
    layer: weakref.ref[torch.nn.Module] | None = None
    attribute: str = ""
    baked: torch.Tensor | None = None
    """One on the host is read once, by the capture."""

    def replacement(self) -> torch.Tensor | None:
        """What its layer holds in its place."""
        if self.layer is None or (layer := self.layer()) is None:
            return None
        parts = (layer._parameters, layer._buffers, vars(layer))
        now = next((each[self.attribute] for each in parts if self.attribute in each), None)
        is_other = now is not None and is_plain(now) and storages.of(now).data_ptr() != self.address
        return now if is_other else None


class _Capture(Capture):
    def __init__(self, pooled: set[int]) -> None:
        self.tape = Tape(self._keep)
        self.inputs: dict[int, _Input] = {}
        self.has_agreed = False
        self.account: Account | None = None
        self._pooled = pooled
        self._unwritten: set[int] = set()
        self._lost: set[int] = set()

    def operator(self, function: Any, args: Any, kwargs: dict[str, Any], proceed: Proceed) -> Any:
        if (
            self.is_opaque
            or not hasattr(function, "_schema")
            or describe(function).kind is Kind.VIEW
        ):
            return proceed()
        call = OpCall.bind(function, args, kwargs)
        is_foreign = call.traits.is_custom or call.traits.is_collective
        if is_foreign or call.arguments.get("generator") or not all(map(is_plain, call.tensors)):
            self.is_opaque = True
            return proceed()
        if call.device.type == "cpu":
            return proceed()
        self.is_opaque = True  # Until it is on the tape.
        count, result = len(self.tape.steps), self.tape.record(call, proceed)
        for step in self.tape.steps[count:]:
            self._unwritten -= step.writes
            self._unwritten |= step.changes if call.traits.is_uninitialised else set()
            is_read = not call.traits.reads_only_shape and call.traits.has_values
            if is_read and any(each.slot in self._unwritten for each in step.reads):
                return result  # A kernel that nobody saw has filled it.
        self.is_opaque = False
        return result

    def end(self) -> None:
        """What it has made lies in the graph's pool, where it outlives its tensors."""
        self._pooled.update(e for at, e in enumerate(self.tape.addresses) if at not in self.inputs)
        is_filled_unseen = any(self.tape.storage(each) is not None for each in self._unwritten)
        self.is_opaque |= is_filled_unseen or not self.tape.steps
        self._turns = itertools.cycle(self.inputs)

    def has_lost_an_input(self) -> bool:
        """True once for each. One whose values were the same is left to the usual samples."""
        some = set(itertools.islice(self._turns, _LOOKED_AT)) - self._lost
        lost = {e for e in some if self._is_freed(e) or self.inputs[e].replacement() is not None}
        self._lost |= lost
        return bool(lost)

    def _is_freed(self, slot: int) -> bool:
        own, storage = self.inputs[slot], self.tape.storage(slot)
        if own.baked is not None or own.address in self._pooled or not own.size:
            return False
        return storage is None or storage.data_ptr() != own.address

    def memory(self) -> tuple[dict[int, torch.Tensor], list[str], list[str]]:
        """For an eager run, with the names of the stale inputs and of the freed ones."""
        found, stale, freed = {}, [], []
        written = {slot for step in self.tape.steps for slot in step.writes}
        steps = (each for each in self.tape.steps if each.call.traits.has_values)
        used = {
            e.slot for step in steps if not step.call.traits.reads_only_shape for e in step.reads
        }
        for slot, own in self.inputs.items():
            now, new = self._flat(slot), own.replacement()
            if new is not None and (new.dtype, storages.of(new).nbytes()) == (now.dtype, own.size):
                now = tape.flat(new)
                stale.append(own.name)
            elif self._is_freed(slot):
                freed += [own.name] if slot in used else []
            elif own.baked is not None and not storages.is_equal(now, own.baked):
                stale.append(own.name)
            found[slot] = now.clone() if slot in written else now
        return found, stale, freed

    def _flat(self, slot: int) -> torch.Tensor:
        own, storage = self.inputs[slot], self.tape.storage(slot)
        memory = torch.empty(0, dtype=own.view.dtype, device=own.device)
        if self._is_freed(slot):
            return memory.new_zeros(own.size // memory.element_size())
        if storage is None and own.baked is not None:
            return own.baked
        if storage is None:
            storage = torch._C._construct_storage_from_data_pointer(
                own.address, own.device, own.size
            )
        return memory.set_(storage)

    def results(self) -> Iterator[tuple[str, View, torch.Tensor]]:
        """All that it changes and that the program still holds."""
        views: dict[int, tuple[str, View]] = {}
        for step in self.tape.steps:
            # A forward kernel's further results are for its backward one, and may have padding.
            made = step.results if step.call.traits.is_backward else step.results[:1]
            views.update({e.slot: (f"the result of {step.call.name}", e) for e in made if e})
            for slot in step.writes & self.inputs.keys():
                own = self.inputs[slot]
                count = own.size // own.view.dtype.itemsize
                views[slot] = own.name, replace(own.view, shape=(count,), stride=(1,), offset=0)
        for slot, (name, view) in views.items():
            if (storage := self.tape.storage(slot)) is not None:
                flat = torch.empty(0, dtype=view.dtype, device=storage.device).set_(storage)
                yield f"{name} (#{slot})", view, view.of(flat)

    def _keep(self, slot: int, tensor: torch.Tensor) -> None:
        storage, dtype = storages.of(tensor), str(tensor.dtype).removeprefix("torch.")
        name = f"a {dtype} tensor of shape {tuple(tensor.shape)}"
        own = _Input(
            name, self.tape.view(tensor), tensor.device, storage.data_ptr(), storage.nbytes()
        )
        self.inputs[slot] = own
        if tensor.is_cpu and not tensor.is_pinned():
            own.baked = tape.flat(tensor).clone()
        layer = _innermost_layer()
        for attribute, each in _tensors_of(layer).items():
            if layer is not None and is_plain(each) and storages.of(each).data_ptr() == own.address:
                own.name = f"{type(layer).__name__}.{attribute}"
                own.layer, own.attribute = weakref.ref(layer), attribute


class ReplayChecker(Observer):
    def __init__(self, watch: Watch, registry: CallRegistry, examiner: Examiner) -> None:
        self._watch, self._registry = watch, registry
        self._pacer = Pacer(watch, examiner)
        self._captures: weakref.WeakKeyDictionary[Any, _Capture] = weakref.WeakKeyDictionary()
        self._pooled: set[int] = set()

    def begin_capture(self, graph: Any) -> Capture:
        capture = self._captures[graph] = _Capture(self._pooled)
        return capture

    def replay(self, call: LiveCall, proceed: Proceed) -> Any:
        capture = self._captures.get(call.function)
        if capture is None or capture.is_opaque:
            self._watch.not_seen(NAME, Reason.GRAPH_REPLAY)
            return proceed()
        if capture.account is None:
            text = f"{call.place().line} {[each.call.name for each in capture.tape.steps]}"
            key = object()
            capture.account = Account(
                self._registry.add(key, NAME, Level.GRAPH, call.place(), text)
            )
            self._registry.note_device("cuda")
        account = capture.account
        is_urgent = capture.has_lost_an_input()
        if account.known.is_faulty or not (self._pacer.is_due(account, None) or is_urgent):
            return proceed()
        later: list[Any] = []
        with self._pacer.checking(account, is_new=True):
            found = judging.safely(lambda: _before(capture, later))
        result = proceed()
        if later:
            with self._pacer.checking(account):
                found = judging.safely(lambda: _after(capture, *later))
        if found.outcome.failed:
            self._registry.found(account.known, call.place(), found, None)
        elif found.reason is Reason.GRAPH_REPLAY:
            self._watch.not_seen(NAME, Reason.GRAPH_REPLAY)
        self._registry.judged(account.known, found)
        return result


def _before(capture: _Capture, later: list[Any]) -> Judgement:
    """The eager run draws the numbers that the replay is about to."""
    if capture.tape.drawn and flags.are_generators_held():
        return unchecked(Reason.RANDOM)
    sizes = (each.size // 16 for each in capture.inputs.values())
    if not placing.fits(sum(sizes), torch.device("cuda")):
        raise placing.TooLarge
    memory, stale, freed = capture.memory()
    if freed:
        detail = f"{freed[0]} has been freed since the capture"
        return Judgement(Outcome.WRONG, detail=detail, relation=Relation.STALE_MEMORY)
    source = tapes.Source(capture.tape, memory, {name: view for name, view, _ in capture.results()})
    later += (source, source.play(), stale)
    return tapes.RIGHT


def _after(capture: _Capture, source: tapes.Source, eager: Any, stale: list[str]) -> Judgement:
    got = {name: each for name, _, each in capture.results() if name in eager}
    if not (suspects := source.suspects(got, eager)):
        capture.has_agreed = True
        return tapes.RIGHT
    if stale:
        found = source.as_it_is(suspects[0], got, eager)
        extent = f"{stale[0]} has been replaced or changed since the capture; {found.extent}"
        return replace(found, extent=extent, relation=Relation.STALE_MEMORY)
    if not capture.has_agreed:  # The capture may hold a kernel that nobody saw.
        return unchecked(Reason.GRAPH_REPLAY)
    found = source.judge(got, eager)
    return replace(found, relation=Relation.REPLAY) if found.outcome.failed else found


def _tensors_of(layer: Any) -> dict[str, torch.Tensor]:
    own = {**vars(layer), **layer._parameters, **layer._buffers} if layer is not None else {}
    return {name: each for name, each in own.items() if issubclass(type(each), torch.Tensor)}


def _innermost_layer() -> torch.nn.Module | None:
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code.co_name == "forward" and frame.f_code.co_varnames[:1] == ("self",):
            layer = frame.f_locals.get("self")
            return layer if isinstance(layer, torch.nn.Module) else None
    return None
