"""Holding calls of compiled functions against their own Python: the first ones, and then samples.

A graph's check cannot see a fault of the tracing or of the guards, since the graph holds it too.
"""

from __future__ import annotations

import collections
import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from torchrepro.shared.calls.judgements import Judgement, unchecked
from torchrepro.shared.calls.kernels import Relation
from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.logs.check_log import COMPILED, Level
from torchrepro.shared.logs.watch_log import CallSite
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.worker.backend import flags, isolation
from torchrepro.worker.judge import refusals
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.observers.checker.compiled import gradients
from torchrepro.worker.observers.checker.compiled.aliases import Aliases
from torchrepro.worker.observers.checker.compiled.gradients import Passage
from torchrepro.worker.observers.checker.compiled.pacing import Account, Pacer
from torchrepro.worker.observers.checker.compiled.rehearsal import Rehearsal, Setting
from torchrepro.worker.observers.checker.examining import Examiner, of_a_combination
from torchrepro.worker.observers.checker.graphs import GraphChecker
from torchrepro.worker.observers.checker.registry import CallRegistry, SeenCall
from torchrepro.worker.ops import judging
from torchrepro.worker.watch import nodes, places
from torchrepro.worker.watch.observer import LiveCall, Observer, Proceed, Source, SourceKind
from torchrepro.worker.watch.watch import Watch

__tracebackhide__ = True

_MOST_REFUSALS = 2
"""A first call may import a module or log a warning, which later ones do not."""
_RELATIONS = {
    SourceKind.EXPORTED: Relation.MODULE,
    SourceKind.PACKAGE: Relation.MODULE,
    SourceKind.TRANSFORM: Relation.PLAIN_FORM,
}
_MOST_WAITING = 4
_LAG_CYCLES = 10_000_000
"""About 5 ms of a GPU's time."""


@dataclass
class _Function(Account):
    kind: SourceKind = SourceKind.COMPILED
    copied: set[bool] = field(default_factory=set)
    refusals: int = 0


@dataclass
class _Live:
    """One call that is being checked."""

    function: _Function
    place: CallSite
    has_gradients: bool
    graphs: list[Any] = field(default_factory=list)
    known: list[SeenCall | None] = field(default_factory=list)
    cast: CallSite | None = None
    is_conclusive: bool = False


class SourceChecker(Observer):
    def __init__(self, watch: Watch, registry: CallRegistry, examiner: Examiner) -> None:
        self._watch, self._registry = watch, registry
        self._functions: dict[Any, _Function] = {}
        self._live: _Live | None = None
        self._waiting: collections.deque[Passage] = collections.deque()
        self._pacer, self._aliases = Pacer(watch, examiner), Aliases()

    def operator(self, call: LiveCall, proceed: Proceed) -> Any:
        if self._aliases.pairs and refusals.computes(call.function):
            with isolation.isolated():
                written = OpCall.bind(call.function, call.args, call.kwargs).written
                self._aliases.written(written, lambda: call.place().line)
        return proceed()

    def graph(self, call: LiveCall, proceed: Proceed) -> Any:
        if self._live:
            self._live.graphs.append(call.eager)
            self._live.known.append(self._registry.known.get(GraphChecker.key(call)))
            call.eager.has_its_gradient_checked |= self._live.has_gradients
        return proceed()

    def function(self, call: LiveCall, proceed: Proceed) -> Any:
        if self._waiting and call.function in (
            torch.Tensor.register_hook,
            torch.Tensor.retain_grad,
        ):
            file = getattr(getattr(call.args[-1], "__code__", None), "co_filename", "")
            if not places.is_frameworks(file):  # FSDP's own hooks only wait for a gradient.
                gradients.note_a_hook(call.args[0], call.place)
        return proceed()

    def compiled(self, call: LiveCall, proceed: Proceed) -> Any:
        assert call.source
        source, function = call.source, self._function(call, call.source)
        is_over = function.known.is_faulty or function.refusals >= _MOST_REFUSALS
        if is_over or not self._pacer.is_due(function, call.place()):
            return proceed()
        was_busy = torch.cuda.is_initialized() and not torch.cuda.current_stream().query()
        with self._pacer.checking(function, is_new=True):
            rehearsal = self._rehearse(function, call, source)
        if rehearsal is None:
            return proceed()
        # A missing wait shows only while the GPU lags behind, and the checks let it catch up.
        if was_busy or (torch.cuda.is_initialized() and rehearsal.sandbox.unawaited):
            torch.cuda._sleep(_LAG_CYCLES)
        live = _Live(function, call.place(), bool(rehearsal.gradients) and not source.part)
        outer, self._live = self._live, live
        try:
            inputs, born = gradients.edges_of(rehearsal), nodes.count()
            result = proceed()
            with self._pacer.checking(function), isolation.isolated():
                got = rehearsal.counterparts(source.part(result) if source.part else result)
            self._compare(live, rehearsal, got, inputs, born)
        except BaseException:
            self._registry.judged(function.known, unchecked(Reason.RAISED))
            raise
        finally:
            self._live = outer
            rehearsal.release()
        return result

    def _compare(self, live: _Live, rehearsal: Rehearsal, got: Any, *edges: Any) -> None:
        is_whole = len(live.graphs) == 1 and not live.graphs[0].breaks
        is_whole |= live.function.kind in (SourceKind.EXPORTED, SourceKind.PACKAGE)
        if rehearsal.supervisor.asks_for_the_compiler and not is_whole:
            self._refuse(live.function, "asks whether it is compiled, and only parts of it are")
            self._lacks_its_gradient(live)
            return
        live.cast = self._watch.places.of(rehearsal.sandbox.tape.undone_cast())
        live.is_conclusive = rehearsal.is_conclusive
        self._report(live, functools.partial(rehearsal.judge, got))
        if live.function.kind is SourceKind.COMPILED:
            with isolation.isolated():
                self._aliases.note(
                    got, rehearsal.as_they_lie, lambda e: self._report(live, lambda: e)
                )
        if live.has_gradients and not live.function.known.is_faulty:
            passage = Passage(rehearsal, functools.partial(self._report, live))
            dynamo = sys.modules.get("torch._dynamo")
            if (dynamo and dynamo.config.compiled_autograd) or not passage.follow(got, *edges):
                self._lacks_its_gradient(live)
                return
            self._waiting.append(passage)
            if len(self._waiting) > _MOST_WAITING:
                self._waiting.popleft().release()

    def _report(
        self, live: _Live, judge: Callable[[], Judgement], passage: Passage | None = None
    ) -> None:
        with self._pacer.checking(live.function):
            found = judging.safely(judge)
        if passage and found.reason and found.reason.is_gap:
            self._lacks_its_gradient(live)
        live.is_conclusive &= found.outcome is Outcome.PASS
        live.is_conclusive &= not any(hasattr(each, "has_kernels") for each in live.graphs)
        if live.is_conclusive and (passage or not live.has_gradients):
            for each in filter(None, live.known):  # Even one that is too large.
                self._registry.judged(each, found)
        kind = live.function.kind
        if found.relation is Relation.SOURCE:
            found = replace(found, relation=_RELATIONS.get(kind, Relation.SOURCE))
        # A faulty graph has a finding of its own, with a case.
        is_found = any(hasattr(each, "found") for each in live.graphs)
        if found.outcome.failed and not (is_found or any(e and e.is_faulty for e in live.known)):
            own = live.cast if found.relation is Relation.DROPPED_CAST else None
            place = (passage and passage.culprit) or own or live.place
            self._registry.found(live.function.known, place, found, None)
        found = found if kind is SourceKind.PACKAGE else of_a_combination(found)
        self._registry.judged(live.function.known, found)

    def _lacks_its_gradient(self, live: _Live) -> None:
        if live.has_gradients and any(each.replays for each in live.graphs):
            self._watch.not_seen(COMPILED, Reason.GRAPH_GRADIENT)

    def _function(self, call: LiveCall, source: Source) -> _Function:
        """A model's blocks share their compiled code, and so their checks."""
        owner = inspect.unwrap(getattr(source.owner, "__self__", source.owner))
        own: Any = getattr(owner, "__code__", type(owner))
        line = call.place().line if source.kind is not SourceKind.COMPILED else None
        if (found := self._functions.get(key := (source.name, own, line))) is None:
            text = f"the source of {getattr(own, 'co_name', own)} at {call.place().line}"
            known = self._registry.add(key, source.name, Level.GRAPH, call.place(), text)
            found = self._functions[key] = _Function(known, kind=source.kind)
        return found

    def _rehearse(self, function: _Function, call: LiveCall, source: Source) -> Rehearsal | None:
        plain = source.find() if source.find else source.function
        refusal = _why_not_now() if plain is not None else "has changed since it was exported"
        setting = Setting(source.kind)
        while not refusal:
            rehearsal = Rehearsal(setting, function.copied)
            run = functools.partial(rehearsal.run, plain, call.args, call.kwargs)
            with isolation.isolated():
                refusal = isolation.quietly(run)
            if not refusal:
                return rehearsal
            rehearsal.release()
            if rehearsal.sandbox.lacks_a_copy not in (None, *function.copied):
                function.copied.add(bool(rehearsal.sandbox.lacks_a_copy))
                refusal = None
        self._refuse(function, refusal)
        return None

    def _refuse(self, function: _Function, words: str) -> None:
        function.refusals += 1
        found = unchecked(Reason.PARTS_ONLY, f"its Python {words}")
        if function.kind is SourceKind.COMPILED:
            found = unchecked(Reason.GRAPHS_ONLY, words)
        elif function.kind is SourceKind.PACKAGE:
            found = unchecked(Reason.OUTSIDE_DISPATCHER, f"a package whose module {words}")
        self._registry.judged(function.known, found)


def _why_not_now() -> str | None:
    if flags.are_held():
        return "runs beside other threads"
    if sys.getprofile():
        return "runs under Python's profiler"
    stack = torch.overrides._get_current_function_mode_stack()
    has_modes = any(type(each).__name__ != "DeviceContext" for each in stack)
    has_modes |= bool(torch._C._len_torch_dispatch_stack())
    return "runs under a mode of the program's" if has_modes else None
