"""Checking the graphs of `torch.compile` against the same graphs run eagerly."""

from __future__ import annotations

import contextlib
import copy
import io
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from torchrepro.shared.calls.description import Call, Flags, Layout
from torchrepro.shared.calls.judgements import Investigation, Judgement, unchecked
from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.logs import check_log
from torchrepro.shared.logs.check_log import COMPILED, Level
from torchrepro.shared.logs.watch_log import CallSite
from torchrepro.worker.backend import flags
from torchrepro.worker.judge.compare import precision
from torchrepro.worker.judge.references import placing
from torchrepro.worker.observers.checker import subgraphs
from torchrepro.worker.observers.checker.registry import CallRegistry, SeenCall
from torchrepro.worker.observers.checker.subgraphs import Subgraph
from torchrepro.worker.ops import descriptions, functions, judging, reducing
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch.observer import LiveCall
from torchrepro.worker.watch.watch import Watch

_MOST_COPIED_BYTES = 1 << 28
_MOST_WITHOUT_DROPOUT = 4


class GraphChecker:
    def __init__(self, watch: Watch, registry: CallRegistry) -> None:
        self._watch = watch
        self._registry = registry
        self._without_dropout: set[Any] = set()

    def know(self, call: LiveCall) -> SeenCall:
        data = [each for each in tensors_in(call.args) if not isinstance(each, torch.nn.Parameter)]
        shapes = tuple(each.shape for each in data)
        known = self._registry.known.get((call.eager, shapes))
        if known is not None:
            return known
        self._registry.note_call(_outline(data), call.place(), subgraphs.names(call.eager))
        described = f"{call.eager.code} {shapes}"
        return self._registry.add(
            (call.eager, shapes), COMPILED, Level.GRAPH, call.place(), described
        )

    def before(self, call: LiveCall, known: SeenCall) -> Callable[[Any], Judgement]:
        """The result takes what the program's own run of the graph returned."""
        eager, args = call.eager, call.args
        if subgraphs.has_foreign_operator(eager):
            judgement = unchecked(Reason.FOREIGN_GRAPH)
        elif subgraphs.is_self_contained(eager) and not eager.replays:
            judgement = judging.judge_whole(call.function, args, {}, reference=eager)
        else:
            return self._from_its_outputs(call, known)
        self._note(call, known, judgement, lambda: _Kept(args))
        return lambda _: judgement

    def _from_its_outputs(self, call: LiveCall, known: SeenCall) -> Callable[[Any], Judgement]:
        kept = _Kept(call.args)
        try:
            eager = copy.deepcopy(call.eager)
        except Exception:  # The model's layers are in it, and one of them refuses.
            eager = None

        def judge(result: Any) -> Judgement:
            if any(each.requires_grad for each in tensors_in(result)):
                self._watch.not_seen(COMPILED, Reason.GRAPH_GRADIENT)
            judgement = unchecked(Reason.UNCOPIED_GRAPH)
            if eager is not None:
                judgement = judging.judge_outputs(eager, kept.args(), {}, result)
            self._note(call, known, judgement, lambda: kept)
            return judgement

        return judge

    def _note(
        self, call: LiveCall, known: SeenCall, judgement: Judgement, keep: Callable[[], _Kept]
    ) -> None:
        was_faulty, eager, place = known.is_faulty, call.eager, call.place()
        self._registry.judged(known, judgement)
        is_new_fault = judgement.outcome.failed and not was_faulty and not hasattr(eager, "found")
        if is_new_fault:
            eager.found = True
            self._registry.found(known, place, judgement, None)
        known.is_declined = judgement.reason is Reason.RANDOM
        if not subgraphs.is_self_contained(eager):
            return
        if is_new_fault:
            kept = keep()
            self._registry.later(lambda: self._investigate(known, eager, kept, judgement))
        has_room = len(self._without_dropout) < _MOST_WITHOUT_DROPOUT
        if known.is_declined and has_room and eager not in self._without_dropout:
            self._without_dropout.add(eager)
            if (twin := subgraphs.without_dropout(eager)) is not None:
                kept = keep()
                self._registry.later(lambda: self._check_twin(twin, kept, place))

    def _check_twin(self, twin: Any, kept: _Kept, place: CallSite) -> None:
        """Compiled dropout draws other numbers than eager dropout, so they cannot be compared."""
        known = self._registry.add(twin, COMPILED, Level.GRAPH, place, twin.code)
        with kept.as_it_was():
            judgement = judging.judge_whole(_compiled(twin), kept.args(), {}, reference=twin)
        self._registry.judged(known, judgement)
        if judgement.outcome.failed:
            self._registry.found(known, place, judgement, None)
            self._investigate(known, twin, kept, judgement)

    def _investigate(self, known: SeenCall, eager: Any, kept: _Kept, judgement: Judgement) -> None:
        args = kept.args()
        with kept.as_it_was():
            part = subgraphs.narrowed(eager, args, judgement, _judge_alone)
            if part is None:
                return
            function = functions.defined_by(part.source)
            call = descriptions.describe(
                function, part.args, {}, with_values=True, source=part.source
            )
            values = descriptions.tensors_of(function, part.args, {})
            values = {name: each.detach().to("cpu", copy=True) for name, each in values.items()}
        call = replace(call, compiled=True)
        node = subgraphs.most_telling(part.nodes, eager)

        def write(result: Investigation, saved: str | None) -> None:
            name, place = subgraphs.name_of(node), subgraphs.place_of(node, self._watch.places)
            entry = check_log.Investigated(known.number, result, saved, name, place)
            self._watch.write(entry)

        write(Investigation(call, judgement), None)  # What follows may crash.
        result = reducing.investigate(call, values=values, seconds=0)
        write(result, self._registry.saved(known, result, values))


class _Kept:
    """A graph's arguments as they were, off the GPU. A large model's weights are not copied."""

    def __init__(self, args: Sequence[Any]) -> None:
        tensors = tensors_in(args)
        is_large = sum(each.numel() * each.element_size() for each in tensors) > _MOST_COPIED_BYTES
        self._given = [
            None if isinstance(each, torch.Tensor) and not (is_large and _is_weight(each)) else each
            for each in args
        ]
        copied = {at: e for at, e in enumerate(args) if e is not None and self._given[at] is None}
        self._wants_grad = {at: each.requires_grad for at, each in copied.items()}
        self._bytes = io.BytesIO()
        torch.save({at: each.detach() for at, each in copied.items()}, self._bytes)
        self._device = placing.device_among(tensors).type
        self._grad, self._autocast = torch.is_grad_enabled(), flags.autocast(self._device)

    def args(self) -> list[Any]:
        self._bytes.seek(0)
        loaded = torch.load(self._bytes, weights_only=False)
        return [
            loaded[at].requires_grad_(self._wants_grad[at]) if at in loaded else each
            for at, each in enumerate(self._given)
        ]

    @contextlib.contextmanager
    def as_it_was(self) -> Iterator[None]:
        dtype = getattr(torch, self._autocast or "bfloat16")
        autocast = torch.autocast(self._device, dtype, bool(self._autocast), cache_enabled=False)
        with torch.set_grad_enabled(self._grad), autocast:
            yield


def compiling_in_this_thread() -> contextlib.AbstractContextManager[Any]:
    """As Python exits, its thread pools take no more work."""
    config = sys.modules.get("torch._inductor.config")
    return config.patch(compile_threads=1) if config else contextlib.nullcontext()


def _is_weight(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter)


def _compiled(function: Any) -> Any:
    compiled = torch.compile(function, dynamic=False)
    return lambda *args: compiled(*args)


def _judge_alone(part: Subgraph) -> Judgement:
    function = functions.defined_by(part.source)
    return judging.judge_whole(_compiled(function), part.args, {}, reference=function)


def _outline(data: Sequence[torch.Tensor]) -> Call:
    """Of a graph, only the device and the dtype."""
    device = placing.device_among(data).type
    dtypes = dict.fromkeys(precision.dtype_name(each.dtype) for each in data)
    tensors = {each: Layout((), (), dtype=each) for each in dtypes}
    return Call(
        COMPILED, device, tensors, {}, Flags(autocast=flags.autocast(device)), compiled=True
    )
