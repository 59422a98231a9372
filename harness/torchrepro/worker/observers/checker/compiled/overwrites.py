"""Results that lie in a CUDA graph's memory, and that the program reads after a later replay.

Each replay may return the very same tensor. So the program gets another for each sampled call, over
the same memory, by which an old result can be told from a new one.
"""

from __future__ import annotations

import collections
import contextlib
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from torchrepro.shared.calls.judgements import Judgement
from torchrepro.shared.calls.kernels import Relation
from torchrepro.shared.logs.check_log import Level
from torchrepro.shared.logs.watch_log import CallSite
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.worker.backend import isolation
from torchrepro.worker.judge import refusals
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.observers.checker.compiled.twins import Alias, laid_over
from torchrepro.worker.observers.checker.registry import CallRegistry
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.plain import is_plain
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch import nodes
from torchrepro.worker.watch.cuda_graphs import NAME
from torchrepro.worker.watch.observer import LiveCall, Observer, Proceed
from torchrepro.worker.watch.watch import Watch

__tracebackhide__ = True

_FIRST_CALLS, _IN_A_ROW = 32, 3
"""After the first calls, so many are followed from each power of two."""
_MOST_BYTES = 1 << 26


@dataclass
class _Result:
    place: CallSite
    has_changed: torch.Tensor | None = None
    """It stays on the device until the result is read, so that nothing waits for it."""


@dataclass
class _Graph:
    calls: int = 0
    returned: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)


class OverwriteChecker(Observer):
    def __init__(self, watch: Watch, registry: CallRegistry) -> None:
        self._watch, self._registry = watch, registry
        self._graphs: dict[int, _Graph] = collections.defaultdict(_Graph)
        self._held: weakref.WeakKeyDictionary[Any, _Result] = weakref.WeakKeyDictionary()
        """By their storages."""

    def operator(self, call: LiveCall, proceed: Proceed) -> Any:
        if self._held and refusals.computes(call.function):
            bound = OpCall.bind(call.function, call.args, call.kwargs)
            self._read((e for e in bound.tensors if all(e is not w for w in bound.written)), call)
        return proceed()

    def graph(self, call: LiveCall, proceed: Proceed) -> Any:
        if self._held:
            self._read(tensors_in(call.args), call)
        is_followed = call.eager.replays and not call.eager.breaks
        return self._follow(call, proceed, is_static=False) if is_followed else proceed()

    def graphed(self, call: LiveCall, proceed: Proceed) -> Any:
        self._read(tensors_in(call.args), call)
        return self._follow(call, proceed, is_static=True)

    def _follow(self, call: LiveCall, proceed: Proceed, *, is_static: bool) -> Any:
        """`is_static` if even the first call's results lie in memory that the next one uses."""
        graph = self._graphs[id(call.function)]
        graph.calls += 1
        since = graph.calls - (1 << graph.calls.bit_length() - 1)
        if graph.calls > _FIRST_CALLS and since >= _IN_A_ROW:
            self._held.clear()
            return proceed()
        before = self._values()
        given = {storages.identity(e) for e in tensors_in(call.args) if is_plain(e)}
        result = proceed()
        with isolation.isolated():
            for key, (own, now) in self._values().items():
                if key in before and own.has_changed is None:
                    own.has_changed = (now != before[key][1]).any()
        aliases: dict[int, Any] = {}

        def handed_out(tensor: torch.Tensor) -> torch.Tensor:
            if not (is_plain(tensor) and tensor.is_cuda) or storages.identity(tensor) in given:
                return tensor
            storage = storages.of(tensor)
            if is_static or storage in graph.returned:
                tensor = _alias(tensor, aliases)
            graph.returned.add(storage)
            self._held.setdefault(storages.of(tensor), _Result(call.place()))
            if is_static and tensor.grad_fn:  # What its backward pass reads is overwritten too.
                tensor.grad_fn.register_prehook(nodes.hook(NAME, self._back, storages.of(tensor)))
            return tensor

        with self._watch.unseen():
            return torch.utils._pytree.tree_map_only(torch.Tensor, handed_out, result)

    def _values(self) -> dict[int, tuple[_Result, torch.Tensor]]:
        found, room = {}, _MOST_BYTES
        with isolation.isolated():
            for storage, own in list(self._held.items()):
                with contextlib.suppress(RuntimeError):  # torch has taken its memory back.
                    if own.has_changed is not None and not own.has_changed:
                        own.has_changed = None
                    if own.has_changed is None and (room := room - storage.nbytes()) >= 0:
                        flat = torch.empty(0, dtype=torch.uint8, device=storage.device)
                        found[id(own)] = own, flat.set_(storage).clone()
        return found

    def _read(self, tensors: Iterable[torch.Tensor], call: LiveCall) -> None:
        for each in filter(is_plain, tensors):
            if (own := self._held.get(storages.of(each))) and own.has_changed is not None:
                self._report(own, call.place().line)

    def _back(self, storage: Any, gradients: Any) -> None:
        if own := self._held.get(storage):
            self._report(own, "its backward pass")

    def _report(self, own: _Result, reader: str) -> None:
        with isolation.isolated():
            if own.has_changed is None or not own.has_changed:
                return
        key = (NAME, own.place.line)
        if key not in self._registry.known:
            known = self._registry.add(key, NAME, Level.GRAPH, own.place, str(key))
            found = Judgement(
                Outcome.WRONG,
                detail=f"a later call has overwritten the result of {own.place.line}",
                relation=Relation.OVERWRITTEN_RESULT,
                harm=f"{reader} reads it",
            )
            self._registry.found(known, own.place, found, None)
            self._registry.judged(known, found)


def _alias(tensor: torch.Tensor, made: dict[int, Any]) -> torch.Tensor:
    """torch counts a result as in use while it is held, so the alias holds it."""
    storage = storages.of(tensor)
    if (key := storages.identity(tensor)) not in made:
        construct = torch._C._construct_storage_from_data_pointer
        made[key] = construct(storage.data_ptr(), tensor.device, storage.nbytes())
    vars(made[key]).setdefault("results", []).append(tensor)
    with torch.no_grad():
        own = laid_over(made[key], tensor)
    return Alias.apply(tensor, [own]) if tensor.requires_grad else own
