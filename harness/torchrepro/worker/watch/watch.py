"""Showing a process's calls to observers, each with the user's line."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from torchrepro.shared.calls.reasons import Reason, Unchecked
from torchrepro.shared.logs import watch_log
from torchrepro.shared.logs.watch_log import CallSite, Settings
from torchrepro.worker.ops.functions import short_name
from torchrepro.worker.watch import inner_functions, modes, nodes, places
from torchrepro.worker.watch.compiler import CompilerWatch
from torchrepro.worker.watch.log import Log
from torchrepro.worker.watch.observer import LiveCall, Observer
from torchrepro.worker.watch.patches import Patches
from torchrepro.worker.watch.regions import Regions

__tracebackhide__ = True

_NOWHERE = CallSite("unknown", 0)
_TRACERS = (
    ("torch.jit", "trace_module"),
    ("torch.jit._trace", "trace_module"),
    ("torch.jit._trace", "_check_trace"),
    ("torch._C", "_create_function_from_trace"),
    ("torch._C", "_create_function_from_trace_with_dict"),
    ("torch._C", "_create_graph_by_tracing"),
)


class _Thread(threading.local):
    within: str | None = None


class Watch:
    def __init__(self, log: Log, settings: Settings) -> None:
        self.log = log
        self.write = log.write
        self.settings = settings
        self.places = places.Places(settings.root)
        self.overhead_s = 0.0
        """The time that observers have spent on work of their own."""
        self._observers: list[Observer] = []
        self.regions = Regions(settings, self._observers)
        self._thread = _Thread()
        self._said: set[object] = set()
        self._undo = contextlib.ExitStack()
        self._is_on = False

    unseen = staticmethod(modes.none_at_all)

    @property
    def step(self) -> int:
        return self.regions.step

    @property
    def folder(self) -> str:
        return self.log.folder

    @property
    def rank(self) -> int | None:
        return self.log.rank

    @property
    def is_main(self) -> bool:
        return self.log.is_main

    @property
    def models(self) -> list[torch.nn.Module]:
        return [module for module, model in self.regions.models.items() if model.parameters]

    def note_new_call(self) -> None:
        """An observer has met a new call, so the region that made it is shown next time too."""
        self.regions.new_call_count += 1

    def end_program(self) -> NoReturn:
        """As `Settings.steps` does."""
        self.regions.end_program()

    def write_once(self, entry: object) -> None:
        if entry not in self._said:
            self._said.add(entry)
            self.write(entry)

    def not_seen(self, what: str, reason: Reason, detail: str = "") -> None:
        self.write_once(watch_log.Unseen(what, Unchecked(reason, detail), self.place()))

    def start(self) -> None:
        prefix = os.path.realpath(sys.prefix)
        self.write(watch_log.TorchLoaded(str(torch.__version__), sys.executable, prefix))
        for name, options in self.settings.observers.items():
            module = importlib.import_module(f"torchrepro.worker.observers.{name}")
            self._observers.append(module.observer(self, options))
        self._operators, self._functions, self._graphs = (
            [
                getattr(each, name)
                for each in reversed(self._observers)
                if getattr(type(each), name) is not getattr(Observer, name)
            ]
            for name in ("operator", "function", "graph")
        )
        self._modes: list[Any] = [modes.OperatorMode(self._operator)] if self._operators else []
        if self._operators or self._functions:  # The function mode also gives backward its lines.
            self._modes.append(modes.FunctionMode(self._function))
        self.regions.start(self._undo)
        CompilerWatch(self._graph, self.write_once).start(self._undo)
        patch = Patches(self._undo)
        patch.around(threading.Thread, "_bootstrap_inner", self._run_thread)
        patch.around(torch.cuda.CUDAGraph, "capture_begin", self._capture_cuda_graph)
        if self.settings.every_function and self._functions:
            inner_functions.show(patch)
            patch.around(torch.autograd, "backward", self._showing_functions)
        for owner, name in _TRACERS:
            if hasattr(sys.modules.get(owner), name):
                patch.around(sys.modules[owner], name, _trace)
        self._is_on = True
        modes.put_on(self._modes)

    def forked(self) -> None:
        self._said.clear()
        for observer in self._observers:
            observer.forked()

    def raised(self, error: BaseException) -> None:
        for observer in self._observers:
            observer.raised(error)

    def stop(self) -> None:
        self._is_on = False
        modes.take_off()
        self._undo.close()
        self.regions.close()

    def close(self, *, interrupted: bool) -> None:
        """After `stop`, the observers finish their work."""
        with modes.none_at_all():
            for observer in self._observers:
                observer.close(interrupted)

    def place(self) -> CallSite:
        """Of the call that this thread is making. A backward call has its forward's line."""
        frame, outer = sys._getframe(1), self.regions.backward_frame
        module, within, node = self.regions.module_name(), self._thread.within, nodes.current()
        if node is None and outer is None:
            return self.places.of(places.stack(frame), module, within) or _NOWHERE
        # A hook, a custom backward or a recomputation has lines of its own.
        own = self.places.of(places.stack(frame, outer), module, within) if outer else None
        tagged = None if node is None else node.metadata.get(nodes.PLACE)
        found = own or tagged or self.places.of(places.stack(outer or frame)) or _NOWHERE
        return _backward(found)

    def note(self) -> Any:
        node = nodes.current()
        return None if node is None else node.metadata.get(nodes.NOTE)

    def _run_thread(self, original: Any, thread: threading.Thread) -> None:
        modes.put_on(self._modes)
        try:
            original(thread)
        finally:
            modes.take_off()

    def _showing_functions(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`Tensor.backward` has left the mode, but a checkpoint calls functions again inside."""
        with contextlib.ExitStack() as undo:
            undo.callback(modes.take_off(operators=False))
            modes.put_on(self._modes[-1:])
            undo.callback(modes.take_off, operators=False)
            return original(*args, **kwargs)

    def _capture_cuda_graph(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.not_seen("CUDA graph", Reason.GRAPH_REPLAY)
        return original(*args, **kwargs)

    def _shown(self, handlers: Sequence[Callable[..., Any]], call: LiveCall) -> Any:
        proceed: Callable[[], Any] = call.run
        for handler in handlers if self._is_on else ():
            proceed = functools.partial(handler, call, proceed)
        return proceed()

    def _operator(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self._shown(self._operators, LiveCall(function, args, kwargs, self.place))

    def _function(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, thread = short_name(function), self._thread
        if name in ("backward", "grad"):
            return function(*args, **kwargs)
        learns = torch.is_grad_enabled() and not self.regions.is_unseen
        earlier = nodes.of((args, kwargs)) if learns else []
        outer, thread.within = thread.within, name
        try:
            call = LiveCall(function, args, kwargs, self.place)
            result = self._shown(self._functions, call)
            for node in nodes.made(result, earlier) if learns else ():
                node.metadata.update({nodes.PLACE: self.place(), nodes.NOTE: call.note})
            return result
        finally:
            thread.within = outer

    def _graph(self, compiled: Any, eager: Any, args: Sequence[Any]) -> Any:
        earlier = nodes.of(args)
        result = self._shown(self._graphs, LiveCall(compiled, args, {}, self.place, eager))
        for node in nodes.made(result, earlier):
            if node.name().startswith("CompiledFunction"):
                node.register_prehook(_leave_modes)
        return result


def _trace(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Under a dispatch mode, TorchScript's tracer loses track of each result."""
    put_back = modes.take_off()
    try:
        return original(*args, **kwargs)
    finally:
        put_back()


def _leave_modes(gradients: Any) -> None:
    """For one node, which may compile: autograd restores the thread's state after each."""
    modes.take_off()


@functools.cache
def _backward(place: CallSite) -> CallSite:
    return dataclasses.replace(place, backward=True)
