"""Keeping track of the pass that each thread is in, so that an error or a crash names its call."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import traceback
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torchrepro.shared.calls.description import Layout
from torchrepro.shared.logs import capture_log
from torchrepro.shared.logs.capture_log import Pass
from torchrepro.shared.logs.watch_log import Activity, CallSite
from torchrepro.worker.observers.recorder.saved_inputs import InputSaver
from torchrepro.worker.ops import descriptions
from torchrepro.worker.tensors import plain
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch import nodes, places
from torchrepro.worker.watch.observer import Proceed
from torchrepro.worker.watch.regions import graph_task
from torchrepro.worker.watch.watch import Watch

__tracebackhide__ = True


@dataclass
class CallRun:
    """One run of a call, to which autograd may come back. Holding a node would make a cycle."""

    call: int
    place: CallSite
    device: torch.device
    is_new: bool
    """Whether no such pass has run before."""
    values: dict[str, torch.Tensor] = field(default_factory=dict)
    """Its inputs, if they are to be saved."""
    gradients: dict[str, Layout] = field(default_factory=dict)


class Passes:
    def __init__(self, watch: Watch, settings: capture_log.CaptureSettings) -> None:
        self.is_on = True
        self.settings = settings
        self._watch = watch
        self._saver = InputSaver(watch.folder)
        self._known: dict[Hashable, Pass] = {}
        self._backwards: set[Hashable] = set()
        self._counter = itertools.count(1)
        self._current: dict[int, tuple[Pass, bool]] = {}
        """By thread, each with whether a backward pass was running."""
        self._raised: tuple[int, str] | None = None

    def current(self) -> Pass | None:
        if self._current and graph_task() == -1:  # An error in a node skips the node's last hook.
            for thread, (_, is_in_backward) in list(self._current.items()):
                if is_in_backward:
                    self._leave(thread)
        return self._current.get(threading.get_ident(), (None,))[0]

    def forward(self, run: CallRun, proceed: Proceed) -> Any:
        outer = self.current()  # A backward pass may compute a checkpoint's calls again.
        own = self._pass_of(run, 0)
        self._enter(run, own)
        try:
            result = proceed()
            self._wait(run)
        except Exception as error:
            self._fail(own, error)
            raise
        finally:
            self._note(outer) if outer else self._leave(threading.get_ident())
        return result

    def follow_backward(self, run: CallRun, arguments: Any, result: Any) -> None:
        """Hooks on the autograd nodes that a function made tell when its backward passes run."""
        outputs = list(enumerate(tensors_in(result)))
        for node in nodes.made(result, nodes.of(arguments)):
            slots = [(index, each.output_nr) for index, each in outputs if each.grad_fn is node]
            self._hook(node, run, 1, slots)

    def _hook(self, node: Any, run: CallRun, order: int, slots: Any = ()) -> None:
        node.register_prehook(functools.partial(self._enter_backward, run, order, slots))
        node.register_hook(functools.partial(self._leave_backward, run))

    def _enter_backward(
        self, run: CallRun, order: int, slots: Sequence[tuple[int, int]], gradients: Any
    ) -> None:
        """`slots` pairs an output's place in the call's results with that among the gradients."""
        if not self.is_on:
            return
        with torch._C.DisableTorchFunction():
            for index, slot in slots:
                if gradients[slot] is not None and not plain.why_not_plain(gradients[slot]):
                    run.gradients[str(index)] = descriptions.layout(gradients[slot])
                    if self.settings.save_tensors:
                        run.values[f"gradient{index}"] = gradients[slot].detach()
        key = (run.call, order, _alike(run.gradients))
        run.is_new = key not in self._backwards
        self._backwards.add(key)
        self._enter(run, self._pass_of(run, order))

    def _leave_backward(self, run: CallRun, results: Any, gradients: Any) -> None:
        if not self.is_on:
            return
        self._wait(run)
        self._leave(threading.get_ident())
        if torch.is_grad_enabled():  # Under create_graph=True, these are differentiated in turn.
            for node in set(nodes.of(results)) - {None, *nodes.of(gradients)}:
                self._hook(node, run, 2)

    def made_nan(self, run: CallRun) -> None:
        self._fail(self._pass_of(run, 0), None)

    def program_raised(self, error: BaseException) -> None:
        """Write how the program ended, and whether a recorded call was the cause."""
        if not self.is_on:
            return
        if isinstance(error, SystemExit):
            if not error.code or error.__context__ is None:
                return
            error = error.__context__
        causes: list[BaseException] = [error]
        while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
            causes.append(cause)
        identities = [_identity(each) for each in causes]
        in_backward = next(filter(_came_from_backward, causes), None)
        if self._current and in_backward and self._raised not in identities:
            self._fail(list(self._current.values())[-1][0], in_backward)
        by_call = self._raised in identities
        self._watch.write(capture_log.ProgramRaised(places.message(error), by_call))

    def _pass_of(self, run: CallRun, order: int) -> Pass:
        gradients = dict(run.gradients) if order else {}
        key = (run.call, run.place, order, _alike(gradients))
        if key not in self._known:
            self._known[key] = Pass(next(self._counter), run.call, run.place, order, gradients)
            self._watch.write(self._known[key])
        return self._known[key]

    def _enter(self, run: CallRun, entered: Pass) -> None:
        self._wait(run)  # An earlier kernel's fault must not be blamed on this call.
        if run.is_new and run.device.type == "cuda":
            self._note_memory(run.device.index)
        if self.settings.save_tensors:
            with self._watch.unseen(), torch._C.DisableTorchFunction():
                self._saver.save(run.call, run.values)
        self._note(entered)

    def _note(self, entered: Pass) -> None:
        self._current[threading.get_ident()] = entered, graph_task() != -1
        self._watch.log.doing(Activity.RUNNING, entered.number)

    def _leave(self, thread: int) -> None:
        if left := self._current.pop(thread, None):
            self._watch.log.doing(Activity.NONE, left[0].number, thread)

    def _wait(self, run: CallRun) -> None:
        """CUDA reports a fault late. Waiting for every call would slow a step severalfold."""
        is_wanted = run.device.type == "cuda" and (run.is_new or self.settings.sync)
        if is_wanted and not torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize(run.device)

    def _note_memory(self, index: int | None = None) -> None:
        if torch.cuda.is_initialized():
            with contextlib.suppress(RuntimeError):  # After a fault, the last reading stands.
                index = torch.cuda.current_device() if index is None else index
                self._watch.write(capture_log.GpuMemory(*torch.cuda.mem_get_info(index)))

    def _fail(self, failed: Pass, error: BaseException | None) -> None:
        message = None if error is None else places.message(error)
        entry = capture_log.PassFailed(failed.number, message)
        self._raised = self._raised if error is None else _identity(error)
        self._saver.set_aside(failed.call, entry)
        self._note_memory()
        self._watch.write(entry)


def _alike(gradients: dict[str, Layout]) -> Hashable:
    return frozenset((index, each.for_a_kernel) for index, each in gradients.items())


def _came_from_backward(error: BaseException) -> bool:
    names = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(name in ("torch.autograd", "torch.autograd.graph") for name in names)


def _identity(error: BaseException) -> tuple[int, str]:
    """Keeping the error itself would keep a failed step's tensors alive, in its traceback."""
    return id(error), places.message(error)
