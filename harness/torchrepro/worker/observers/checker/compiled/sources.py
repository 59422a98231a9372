"""Holding calls of compiled functions against their own Python: the first ones, and then samples.

A graph's check cannot see a fault of the tracing or of the guards, since the graph holds it too.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from torchrepro.shared.calls.judgements import Judgement, unchecked
from torchrepro.shared.calls.kernels import Relation
from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.logs.check_log import COMPILED, Level
from torchrepro.shared.logs.watch_log import CallSite
from torchrepro.worker.backend import flags, isolation
from torchrepro.worker.observers.checker import sampling
from torchrepro.worker.observers.checker.compiled import gradients
from torchrepro.worker.observers.checker.compiled.gradients import Passage
from torchrepro.worker.observers.checker.compiled.rehearsal import Rehearsal, Setting
from torchrepro.worker.observers.checker.examining import Examiner, of_a_combination
from torchrepro.worker.observers.checker.registry import CallRegistry, SeenCall
from torchrepro.worker.ops import judging
from torchrepro.worker.watch import modes, nodes, places
from torchrepro.worker.watch.observer import LiveCall, Observer, Proceed
from torchrepro.worker.watch.watch import Watch

__tracebackhide__ = True

_ALWAYS = 2
"""The time of a first check says little, since it includes imports."""
_FIRST_CALLS, _CHEAP_S = 4, 0.5
"""So many calls from each line are checked, if a check takes less than this."""
_PART_OF_A_BUDGET = 0.4
_MOST_REFUSALS = 2
"""A first call may import a module or log a warning, which later ones do not."""
_MOST_WAITING = 4
_LAG_CYCLES = 10_000_000
"""About 5 ms of a GPU's time."""


@dataclass
class _Function:
    known: SeenCall
    calls: collections.Counter[CallSite] = field(default_factory=collections.Counter)
    copied: set[bool] = field(default_factory=set)
    refusals: int = 0
    check_s: float = 0.0


class SourceChecker(Observer):
    def __init__(self, watch: Watch, registry: CallRegistry, examiner: Examiner) -> None:
        self._watch, self._registry, self._examiner = watch, registry, examiner
        self._functions: dict[Any, _Function] = {}
        self._graphs: list[Any] | None = None
        self._waiting: collections.deque[Passage] = collections.deque()
        self._began, self._spent_s = time.monotonic(), 0.0

    def graph(self, call: LiveCall, proceed: Proceed) -> Any:
        if self._graphs is not None:
            self._graphs.append(call.eager)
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
        function = self._function(call)
        if function.known.is_faulty or not self._is_due(function, place := call.place()):
            return proceed()
        was_busy = torch.cuda.is_initialized() and not torch.cuda.current_stream().query()
        with self._checking(function, is_new=True):
            rehearsal = self._rehearse(function, call)
        if rehearsal is None:
            return proceed()
        if was_busy:  # A missing wait shows only while the GPU lags behind, as it did.
            torch.cuda._sleep(_LAG_CYCLES)
        inputs, born = gradients.edges_of(rehearsal), nodes.count()
        graphs = self._graphs = []
        try:
            result = proceed()
        except BaseException:
            self._registry.judged(function.known, unchecked(Reason.RAISED))
            raise
        finally:
            self._graphs = None
        is_whole = len(graphs) == 1 and not graphs[0].breaks
        if rehearsal.supervisor.asks_for_the_compiler and not is_whole:
            self._refuse(function, "asks whether it is compiled, and only parts of it are")
            return result

        def report(judge: Callable[[], Judgement], passage: Passage | None = None) -> None:
            with self._checking(function):
                found = of_a_combination(judging.safely(judge))
            if found.outcome.failed and not any(hasattr(each, "found") for each in graphs):
                own = (passage and passage.culprit) or place
                if found.relation is Relation.DROPPED_CAST:
                    own = self._watch.places.of(cast_lines) or place
                self._registry.found(function.known, own, found, None)
            self._registry.judged(function.known, found)

        tape = rehearsal.sandbox.tape
        undone = (tape.undoes_a_cast(each) for each in tape.steps)
        cast_lines = next((tape.narrowed[each] for each in undone if each is not None), [])
        with isolation.isolated():
            got = rehearsal.counterparts(result)
        report(functools.partial(rehearsal.judge, got))
        if rehearsal.gradients and not function.known.is_faulty:
            self._follow(Passage(rehearsal, report), got, inputs, born)
        return result

    def _follow(self, passage: Passage, *given: Any) -> None:
        if not torch._dynamo.config.compiled_autograd and passage.follow(*given):
            self._waiting.append(passage)
            if len(self._waiting) > _MOST_WAITING:
                self._waiting.popleft().release()

    def _function(self, call: LiveCall) -> _Function:
        owner = inspect.unwrap(getattr(call.function, "__self__", call.function))
        key = getattr(owner, "__code__", type(owner))  # A model's blocks share their compiled code.
        if (found := self._functions.get(key)) is None:
            place = call.place()
            text = f"the source of {getattr(key, 'co_name', key)} at {place.line}"
            known = self._registry.add(text, COMPILED, Level.GRAPH, place, text)
            found = self._functions[key] = _Function(known)
        return found

    def _is_due(self, function: _Function, place: CallSite) -> bool:
        if function.refusals >= _MOST_REFUSALS:
            return False
        function.calls[place] += 1
        is_early = function.calls[place] <= _FIRST_CALLS and function.check_s < _CHEAP_S
        is_early |= sum(function.calls.values()) <= _ALWAYS
        if is_early or self._watch.settings.every_call:
            return True
        budget = sampling.GPU if torch.cuda.is_initialized() else sampling.CPU
        run_s = time.monotonic() - self._began - self._watch.overhead_s
        earned_s = _PART_OF_A_BUDGET * (budget.share * run_s + budget.grace_s)
        if self._spent_s + function.check_s > earned_s:
            return False
        self._spent_s += function.check_s
        return True

    @contextlib.contextmanager
    def _checking(self, function: _Function, *, is_new: bool = False) -> Iterator[None]:
        began, count = time.monotonic(), nodes.count()
        try:
            with self._examiner.checking(function.known), modes.only([]):
                yield
        finally:
            function.check_s = time.monotonic() - began + (0 if is_new else function.check_s)
            # The watch would take a step with more nodes for one with a new branch.
            self._watch.regions.thread.nodes_before += nodes.count() - count

    def _rehearse(self, function: _Function, call: LiveCall) -> Rehearsal | None:
        setting, refusal = Setting(), _why_not_now()
        while not refusal:
            rehearsal = Rehearsal(setting, function.copied)
            run = functools.partial(rehearsal.run, call.function, call.args, call.kwargs)
            with isolation.isolated():
                refusal = isolation.quietly(run)
            if not refusal:
                return rehearsal
            if rehearsal.sandbox.lacks_a_copy not in (None, *function.copied):
                function.copied.add(bool(rehearsal.sandbox.lacks_a_copy))
                refusal = None
        self._refuse(function, refusal)
        return None

    def _refuse(self, function: _Function, words: str) -> None:
        function.refusals += 1
        self._registry.judged(function.known, unchecked(Reason.GRAPHS_ONLY, words))


def _why_not_now() -> str | None:
    if flags.are_held():
        return "runs beside other threads"
    if sys.getprofile():
        return "runs under Python's profiler"
    stack = torch.overrides._get_current_function_mode_stack()
    has_modes = any(type(each).__name__ != "DeviceContext" for each in stack)
    has_modes |= bool(torch._C._len_torch_dispatch_stack())
    return "runs under a mode of the program's" if has_modes else None
