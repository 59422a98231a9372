"""Showing a process's calls to observers, each with the user's line."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch

from torchrepro.shared.calls.reasons import Reason, Unchecked
from torchrepro.shared.logs import watch_log
from torchrepro.shared.logs.watch_log import CallSite, Settings
from torchrepro.worker.watch import callers, guard, inner_functions, modes, nodes, places, signals
from torchrepro.worker.watch.blind_spots import kernels, threads
from torchrepro.worker.watch.blind_spots.custom_kernels import CustomKernels
from torchrepro.worker.watch.calls import Calls
from torchrepro.worker.watch.compiler import CompilerWatch
from torchrepro.worker.watch.cuda_graphs import CudaGraphs
from torchrepro.worker.watch.exports import Exports
from torchrepro.worker.watch.log import Log
from torchrepro.worker.watch.observer import Observer
from torchrepro.worker.watch.patches import Patches
from torchrepro.worker.watch.regions import Regions
from torchrepro.worker.watch.transforms import Transforms
from torchrepro.worker.watch.updates import Updates

__tracebackhide__ = True

_NOWHERE = CallSite("unknown", 0)
# Under a dispatch mode, TorchScript's tracer loses track of each result.
_TRACERS = (
    ("torch.jit", "trace_module"),
    ("torch.jit._trace", "trace_module"),
    ("torch.jit._trace", "_check_trace"),
    ("torch._C", "_create_function_from_trace"),
    ("torch._C", "_create_function_from_trace_with_dict"),
    ("torch._C", "_create_graph_by_tracing"),
)
# These cannot give a class to a tensor that has passed through a mode, as it has one already.
_SUBCLASSING = ("__new__", "as_subclass") if torch.__version__ < "2.6" else ("__new__",)


class Watch:
    def __init__(self, log: Log, settings: Settings, end_program: Callable[[], None]) -> None:
        self.log = log
        self.write = log.write
        self.settings = settings
        self.end_program = end_program
        """As `Settings.steps` does. It returns only where the program is not ours to end."""
        self.places = places.Places(settings.root)
        self.overhead_s = 0.0
        """The time that observers have spent on work of their own."""
        self._observers: list[Observer] = []
        self.regions = Regions(settings, self._observers, self.place, end_program)
        self._calls = Calls(self.regions, self.place, self.not_seen)
        self._said: set[object] = set()
        self._undo = contextlib.ExitStack()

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
        known = [each.module() for each in list(self.regions.models.values()) if each.layers]
        return [each for each in known if each is not None]

    def replaying(self, model: torch.nn.Module) -> contextlib.AbstractContextManager[None]:
        """Inside, an observer's own run of a model is shown, and counts as no step."""
        return self.regions.replaying(model)

    def note_new_call(self) -> None:
        """An observer has met a new call, so the region that made it is shown next time too."""
        self.regions.pace.news += 1

    def write_once(self, entry: object) -> None:
        if entry not in self._said:
            self._said.add(entry)
            self.write(entry)

    def not_seen(
        self, what: str, reason: Reason, detail: str = "", line: places.Line | None = None
    ) -> None:
        """Names a gap once, at `line` or else at the first line that meets it."""
        if (what, reason) not in self._said:
            self._said.add((what, reason))
            place = self.places.of([line]) if line else self.place()
            self.write(watch_log.Unseen(what, Unchecked(reason, detail), place))

    def start(self, *, is_block: bool) -> None:
        prefix = os.path.realpath(sys.prefix)
        self.write(watch_log.TorchLoaded(str(torch.__version__), sys.executable, prefix))
        for name, options in self.settings.observers.items():
            module = importlib.import_module(f"torchrepro.worker.observers.{name}")
            made = module.observer(self, options)
            self._observers += made if isinstance(made, list) else [made]
        undo, patch, regions = self._undo, Patches(self._undo), self.regions
        # Reading a tensor's shape must run no code of its subclass, or of the program's modes.
        undo.enter_context(guard.reporting(self._failed, torch._C.DisableTorchFunction))
        signals.hold_back(undo)
        self._modes = self._calls.start(self._observers, self.settings)
        regions.start(undo, self._modes, lambda: self.overhead_s)
        Updates(regions, patch).start()
        CompilerWatch(self._calls, self.not_seen).start(undo)
        CudaGraphs(self._calls, self.not_seen).start(patch)
        if self._calls.shows_compiled:
            Transforms(self._calls).start(patch)
            Exports(self._calls).start(undo)
        kernels.notice(
            undo, self.not_seen, CustomKernels(self._calls, regions, self.place, self.not_seen)
        )
        threads.follow(undo, regions, self._modes, self.not_seen, is_block=is_block)
        if self.settings.every_function and self._calls.shows_functions:
            inner_functions.show(patch)
            patch.around(torch.autograd, "backward", self._showing_functions)
        for owner, name in _TRACERS:
            if hasattr(sys.modules.get(owner), name):
                patch.around(sys.modules[owner], name, _past_the_modes)
        for name in _SUBCLASSING:
            patch.around(torch.Tensor, name, _past_the_modes)

    def forked(self) -> None:
        self._said.clear()
        for observer in self._observers:
            observer.forked()

    def raised(self, error: BaseException) -> None:
        for observer in self._observers:
            observer.raised(error)

    def stop(self) -> None:
        self._calls.stop()
        callers.forget()
        modes.take_off()
        self._undo.close()
        self.regions.close()
        for place in list(self.regions.missed.values())[:1]:
            self.write(watch_log.Unseen("torch.profiler", Unchecked(Reason.PROFILED), place))

    def close(self, *, interrupted: bool) -> None:
        """After `stop`, the observers finish their work."""
        with modes.none_at_all():
            for observer in self._observers:
                observer.close(interrupted)

    def place(self) -> CallSite:
        """Of the call that this thread is making. A backward call has its forward's line."""
        frame, outer = sys._getframe(1), self.regions.backward_frame
        module, within, node = self.regions.module_name(), self._calls.within, nodes.current()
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

    def _showing_functions(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`Tensor.backward` has left the mode, but a checkpoint calls functions again inside."""
        with contextlib.ExitStack() as undo:
            undo.callback(modes.take_off(operators=False))
            modes.put_on(self._modes[-1:])
            undo.callback(modes.take_off, operators=False)
            return original(*args, **kwargs)

    def _failed(self, what: str, error: Exception) -> None:
        files = [(e.f_code.co_filename, line) for e, line in traceback.walk_tb(error.__traceback__)]
        file, line = [each for each in files if each[0].startswith(callers.PACKAGE)][-1]
        where = f"{file.removeprefix(callers.PACKAGE)}:{line}"
        self.not_seen(what, Reason.WATCH_FAILED, f"{type(error).__name__} at {where}")


def _past_the_modes(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    put_back = modes.take_off()
    try:
        return original(*args, **kwargs)
    finally:
        put_back()


@functools.cache
def _backward(place: CallSite) -> CallSite:
    return dataclasses.replace(place, backward=True)
