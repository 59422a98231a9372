"""Handing each operator, function and compiled graph to the observers, or passing it on unseen."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.logs.watch_log import CallSite, Settings
from torchrepro.worker.ops.functions import short_name
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch import guard, modes, nodes, patches, rerouted, signatures
from torchrepro.worker.watch.callers import Caller
from torchrepro.worker.watch.observer import (
    Capture,
    LiveCall,
    LiveKernel,
    Observer,
    Proceed,
    Source,
    SourceKind,
)
from torchrepro.worker.watch.regions import Regions

__tracebackhide__ = True

NotSeen = Callable[..., None]
"""`Watch.not_seen`."""

_RUN_A_BACKWARD_PASS = ("backward", "grad")
_LAZY = (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer)
_MOST_LINES = 200_000


class _Thread(threading.local):
    within: str | None = None
    operators = 0
    compiled = 0
    has_a_source = False
    call_site: CallSite | None = None


class Calls:
    def __init__(self, regions: Regions, place: Callable[[], CallSite], not_seen: NotSeen) -> None:
        self.is_on = False
        self._regions, self._place, self._not_seen = regions, place, not_seen
        self.capture: Capture | None = None
        self._thread = _Thread()
        self._lines: set[Hashable] = set()
        """Each line that has run watched: alone, with its arguments' outline, and with sizes."""
        self._replayed: weakref.WeakSet[Any] = weakref.WeakSet()
        self._node_kinds: set[str] = set()

    def start(self, observers: Sequence[Observer], settings: Settings) -> list[Any]:
        """Gives the modes that the observers need, the function mode last."""

        def handlers(name: str) -> list[Callable[..., Any]]:
            own = (e for e in observers if getattr(type(e), name) is not getattr(Observer, name))
            return [getattr(each, name) for each in own][::-1]

        self._operators, self._wrapped = handlers("operator"), handlers("wrapped")
        self._functions, self._kernels = handlers("function"), handlers("kernel")
        self._graphs, self._compiled = handlers("graph"), handlers("compiled")
        self._replays, self._graphed = handlers("replay"), handlers("graphed")
        self._captures = handlers("begin_capture")
        self.shows_compiled = bool(self._compiled) and torch.__version__ >= "2.4"
        self.shows_replays = bool(self._replays)
        self.is_on, self.shows_functions = True, bool(self._functions)
        self.shows_kernels = bool(self._kernels)
        self._keeps_kernels = self.shows_functions and not settings.every_function
        wrapped = self._of_wrapped if self._wrapped else None
        ours: list[Any] = [modes.OperatorMode(self._operator, wrapped)] if self._operators else []
        if self._operators or self._functions:  # The function mode also gives backward its lines.
            ours.append(modes.FunctionMode(self._function))
        return ours

    def stop(self) -> None:
        self.is_on = False
        self._lines.clear()

    @property
    def within(self) -> str | None:
        """The public function that this thread is in."""
        return self._thread.within

    @property
    def has_a_source(self) -> bool:
        """Whether an observer answers for the package that this thread is running."""
        return self._thread.has_a_source

    @property
    def is_in_an_operator(self) -> bool:
        return bool(self._thread.operators)

    def _operator(self, operator: Any, args: Any, kwargs: dict[str, Any], caller: Caller) -> Any:
        run = functools.partial(caller, operator, args, kwargs)
        if not self.is_on or self._regions.is_profiled:
            return run()
        call = LiveCall(operator, args, kwargs, self._place)
        return guard.guarded(call.name, functools.partial(self._show_operator, call), run)

    def _of_wrapped(self, operator: Any, args: Any, kwargs: dict[str, Any], caller: Caller) -> Any:
        run = functools.partial(caller, operator, args, kwargs)
        if not self.is_on or self._regions.is_profiled:
            return run()
        call = LiveCall(operator, args, kwargs, self._place)
        return guard.guarded(call.name, functools.partial(_shown, self._wrapped, call), run)

    def _show_operator(self, call: LiveCall, proceed: Proceed) -> Any:
        if (node := nodes.current()) is not None and node.name() not in self._node_kinds:
            self._node_kinds.add(node.name())
            if nodes.PLACE not in node.metadata and self._regions.has_strayed:
                self._not_seen(node.name(), Reason.LATE_BRANCH)
        self._thread.operators += 1
        try:
            return _shown(self._operators, call, proceed)
        finally:
            self._thread.operators -= 1

    def _function(self, function: Any, args: Any, kwargs: dict[str, Any], caller: Caller) -> Any:
        """A quiet step pays for each line of this, up to the guard."""
        if not self.is_on or guard.thread.is_busy:
            return caller(function, args, kwargs)
        thread, pace = self._regions.thread, self._regions.pace
        is_quiet = thread.is_unseen or (
            pace.is_lean and not thread.is_seen and pace.is_steady and self._regions.is_repeating
        )
        if is_quiet and pace.is_lean and not pace.checks_lengths and caller in self._lines:
            return modes.past_operators(caller, function, args, kwargs)
        line = sized = None
        if pace.samples:
            line, sized = _line(function, args, kwargs, caller, not is_quiet or pace.checks_lengths)
        if is_quiet and sized in self._lines:
            pace.lookouts += 1
            return modes.past_operators(caller, function, args, kwargs)
        modes.mend_keys()
        name = short_name(function)
        if name in _RUN_A_BACKWARD_PASS or modes.is_tracing():
            return caller(function, args, kwargs)
        call = LiveCall(function, args, kwargs, self._place)

        def run() -> Any:
            if call.is_whole:
                return modes.past_operators(caller, function, args, kwargs)
            return caller(function, args, kwargs)

        meet = functools.partial(self._meet_function, call, line, (caller, line, sized))
        return guard.guarded(name, meet, run)

    def _meet_function(
        self, call: LiveCall, line: Hashable, marks: Sequence[Hashable], proceed: Proceed
    ) -> Any:
        regions = self._regions
        is_new = line is not None and line not in self._lines
        if regions.is_profiled:
            call.is_whole = True
            result = proceed()
            if is_new and tensors_in(result) and line not in regions.missed:
                regions.missed[line] = self._place()
            return result
        if line is None:
            return self._show_function(call, proceed)
        if len(self._lines) > _MOST_LINES:
            self._lines.clear()
        self._lines.update(marks)
        regions.missed.pop(line, None)
        regions.pace.news += is_new
        if not regions.thread.is_unseen:
            return self._show_function(call, proceed)
        with regions.seen(functions=False):
            return self._show_function(call, proceed)

    def _show_function(self, call: LiveCall, proceed: Proceed) -> Any:
        thread = self._thread
        learns = torch.is_grad_enabled() and not self._regions.thread.is_unseen
        earlier = nodes.of((call.args, call.kwargs)) if learns else []
        call.is_whole = self._keeps_kernels and rerouted.in_forward(call)
        outer, thread.within = thread.within, call.name
        try:
            result = _shown(self._functions, call, proceed)
            for node in nodes.made(result, earlier) if learns else ():
                node.metadata.update({nodes.PLACE: self._place(), nodes.NOTE: call.note})
                if self._regions.pace.checks_lengths:
                    node.register_prehook(self._regions.show_node)
                if self._keeps_kernels and (call.is_whole or rerouted.in_backward(call)):
                    node.register_prehook(_leave_modes)
            return result
        finally:
            thread.within = outer

    def kernel(self, call: LiveKernel, run: Proceed) -> Any:
        """Inside the guard."""
        return _shown(self._kernels, call, run)

    def begin_compiled(self, function: int, model: torch.nn.Module | None) -> None:
        """A compiled function that takes parameters stands for a model, if none has called it."""
        self._thread.compiled = -function
        if not self._regions.is_inside:
            self._regions.begin_inference(-function)
            if model is not None and not (model.training and torch.is_grad_enabled()):
                self._regions.end_inference(-function)

    def compiled(self, source: Source, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """This and the next four are inside the guard."""
        if source.kind is SourceKind.COMPILED:
            self.hide_from_a_capture()
        run = _bound(original, args, kwargs)
        if not self._is_in_the_open:
            return run()
        outer, self._thread.has_a_source = self.has_a_source, source.kind is SourceKind.PACKAGE
        place = self._thread.call_site = self._place()
        try:
            call = LiveCall(source.owner, args, kwargs, lambda: place, source=source)
            return _shown(self._compiled, call, run)
        finally:
            self._thread.has_a_source, self._thread.call_site = outer, None

    def graphed(self, own: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        call, run = LiveCall(own, args, kwargs, self._place), _bound(original, args, kwargs)
        return _shown(self._graphed, call, run) if self._is_in_the_open else run()

    def before_capture(self) -> None:
        self._regions.tell("before_capture")

    def begin_capture(self, graph: Any) -> Capture:
        capture: Capture = self._captures[-1](graph)
        return capture

    def replay(self, graph: Any, run: Proceed) -> Any:
        self.hide_from_a_capture()
        call = LiveCall(graph, (), {}, self._place)
        if self._regions.is_profiled and graph not in self._replayed:
            self._regions.missed[id(graph)] = self._place()
        if not self.is_on or self._regions.is_profiled or modes.is_tracing():
            return run()
        self._replayed.add(graph)
        self._regions.missed.pop(id(graph), None)
        return _shown(self._replays, call, run)

    def hide_from_a_capture(self) -> None:
        """Before work that no operator shows."""
        if self.capture:
            self.capture.is_opaque = True

    @property
    def _is_in_the_open(self) -> bool:
        is_hidden = patches.thread.depth or self._regions.is_profiled or modes.is_tracing()
        return self.is_on and not is_hidden

    def graph(self, compiled: Any, eager: Any, args: Sequence[Any]) -> Any:
        call = LiveCall(compiled, args, {}, self._place_of_a_graph, eager)
        show = functools.partial(self._show_graph, call)
        return guard.guarded("torch.compile", show, functools.partial(compiled, *args))

    def _place_of_a_graph(self) -> CallSite:
        """The compiler's frame stands at its `def`, which says less than the call's line."""
        own = self._place()
        return (own.code.startswith(("def ", "@")) and self._thread.call_site) or own

    def _show_graph(self, call: LiveCall, proceed: Proceed) -> Any:
        regions, earlier = self._regions, nodes.of(call.args)
        is_alone = not regions.is_inside
        data = tuple(each for each in call.args if not isinstance(each, torch.nn.Parameter))
        if is_alone:
            sizes = signatures.sizes(data, with_numbers=False)
            regions.enter(call.eager, sizes, is_model=True)
        if regions.is_profiled:
            if call.eager not in self._lines:
                regions.missed[call.eager] = self._place()
            result = proceed()
        else:
            self._lines.add(call.eager)
            regions.missed.pop(call.eager, None)
            result = _shown(self._graphs, call, proceed)
        made = list(nodes.made(result, earlier))
        for node in made:
            node.metadata[nodes.GRAPH] = True
            if node.name().startswith("CompiledFunction"):
                node.register_prehook(_uncompiled(_leave_modes))
        # Before torch 2.5 a graph holds the model's layers, and later it takes their weights.
        has_weights = len(data) < len(call.args) or any(True for _ in call.eager.parameters())
        if is_alone and has_weights and not (made and regions.steps.trains):
            regions.end_inference(self._thread.compiled)
        return result


def _bound(function: Any, args: Any, kwargs: dict[str, Any]) -> Proceed:
    return functools.partial(function, *args, **kwargs)


def _shown(handlers: Sequence[Callable[..., Any]], call: LiveCall, proceed: Proceed) -> Any:
    # A lazy module's parameter has no values yet, and raises when it is asked for its shape.
    if any(isinstance(each, _LAZY) for each in call.args):
        return proceed()
    for handler in handlers:
        proceed = functools.partial(handler, call, proceed)
    return proceed()


def _line(
    function: Any, args: Any, kwargs: dict[str, Any], caller: Caller, with_sizes: bool
) -> tuple[Hashable, Hashable]:
    """Without its sizes, and with them if asked. None for a call that the guard must deal with."""
    guard.thread.is_busy = True  # The whole guard would cost a quiet step too much.
    try:
        with torch._C.DisableTorchFunction():
            given = (*args, *kwargs.values()) if kwargs else args
            line = (caller, hash(function), signatures.outline(given, has_options=True))
            return line, (line, signatures.sizes(given, with_numbers=True)) if with_sizes else line
    except Exception:
        return None, None
    finally:
        guard.thread.is_busy = False
        guard.release_signals()


@functools.cache
def _uncompiled(hook: Any) -> Any:
    """A backward pass may run inside a compiled function."""
    return torch._dynamo.disable(hook)


def _leave_modes(gradients: Any) -> None:
    """For one node: autograd restores the thread's state after each."""
    modes.take_off()
