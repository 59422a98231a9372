"""A model's forward, a `backward()` and an optimizer's step: the parts of a step that repeat."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import nn

from torchrepro.shared.logs.watch_log import CallSite, Settings
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch import guard, modes, nodes, patches, signatures
from torchrepro.worker.watch.observer import Observer
from torchrepro.worker.watch.pace import Pace, Region
from torchrepro.worker.watch.patches import Patches
from torchrepro.worker.watch.signatures import KnownModel, outline, switches
from torchrepro.worker.watch.steps import Steps

__tracebackhide__ = True

_FAST_PATHS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_RUNS_OF_A_LOOP = 32
"""With no model, fewer runs of a backward pass may be tests that only look alike."""
graph_task = getattr(torch._C, "_current_graph_task_id", lambda: -1)


def may_be_fused(module: nn.Module) -> bool:
    return isinstance(module, _FAST_PATHS) and not module.training


class _Thread:
    def __init__(self) -> None:
        self.modules: list[nn.Module] = []
        self.has_modes = False
        self.is_seen = False
        self.is_unseen = False
        """Outside a region, it is neither."""
        self.repeats_from: int | None = None
        """The count of news as it last entered a model that it had run before."""
        self.model: KnownModel | None = None
        self.updates = 0
        self.nodes_before = 0


class _Own(threading.local):
    def __init__(self) -> None:
        self.thread = _Thread()


class Regions:
    def __init__(
        self,
        settings: Settings,
        observers: Sequence[Observer],
        place: Callable[[], CallSite],
        end: Callable[[], None],
    ) -> None:
        self.step = 0
        self.watched_steps = 0
        self.has_scaler = False
        self.has_strayed = False
        """Whether this backward pass follows an unseen forward that may have taken a new branch."""
        self.backward_frame: FrameType | None = None
        self.models: dict[int, KnownModel] = {}
        """By id, since a module need not be hashable."""
        self.missed: dict[Hashable, CallSite] = {}
        """The regions and lines that have run only under the program's profiler."""
        self._own = _Own()
        self._waiting: _Thread | None = None
        self.steps = Steps()
        self._settings = settings
        self._observers = observers
        self._place, self._end = place, end
        self._numbers = itertools.count()
        self._forwards: set[Hashable] = set()
        self._inferred: set[int] = set()
        self._node_counts: set[int] = set()

    def start(
        self, undo: contextlib.ExitStack, ours: Sequence[Any], spent_s: Callable[[], float]
    ) -> None:
        """`ours` are the modes, the function mode last. `spent_s` gives the time of all checks."""
        self._modes, self._spent_s = ours, spent_s
        asks = [each.wants_lengths for each in self._observers if each.samples]
        self.pace = Pace((lambda lengths: any(ask(lengths) for ask in asks)) if asks else None)
        patch = Patches(undo)
        call = "_call_impl" if hasattr(nn.Module, "_wrapped_call_impl") else "__call__"
        patch.around(nn.Module, call, self._layer, is_of_layers=True)
        patch.around(torch.autograd, "backward", self._backward)
        self._ask_observers()

    @property
    def thread(self) -> _Thread:
        """A GPU's backward pass runs in a thread of autograd's, which stands in for its caller."""
        own = self._own.thread
        return own if own.has_modes or graph_task() == -1 else self._waiting or own

    @property
    def unseen_runs(self) -> int:
        return self.pace.unseen_runs

    @property
    def is_inside(self) -> bool:
        return bool(self.thread.modules or self.thread.updates or self.backward_frame)

    @property
    def is_repeating(self) -> bool:
        """Whether this thread has met nothing new since it entered a model that had run before."""
        return self.thread.repeats_from == self.pace.news

    @property
    def is_profiled(self) -> bool:
        """An observer that samples does so because its work is dear, and would fill a profile."""
        return self.pace.samples and modes.is_profiling()

    def is_resizing(self) -> bool:
        """Asked of a new call: whether it is taken to differ from earlier ones only in a length."""
        return self.is_repeating and self.pace.resizes_in(self.step)

    def enter(self, signature: Hashable, sizes: tuple[int, ...], *, is_model: bool) -> Region:
        region = self.pace.enter(signature, sizes)
        if region.runs == 1:
            self.thread.repeats_from = None
        elif is_model or region.runs > _RUNS_OF_A_LOOP:
            self.thread.repeats_from = self.pace.news
        return region

    def module_name(self) -> str | None:
        stack = self.thread.modules
        model = self.models.get(id(stack[0])) if stack else None
        if model is None:
            return None
        if id(stack[-1]) not in model.names:
            model.names = {id(each): name for name, each in signatures.named_layers(stack[0])}
        return model.names.setdefault(id(stack[-1]), type(stack[-1]).__name__)

    def close(self) -> None:
        if self._inferred:
            self._count_step()

    @contextlib.contextmanager
    def seen(self, *, functions: bool = True) -> Iterator[None]:
        """Whatever the thread and the region, calls are shown inside."""
        thread = self.thread
        before = thread.is_seen, thread.is_unseen, thread.has_modes
        thread.is_seen = thread.has_modes = True
        thread.is_unseen = False
        quiet, patches.thread.quiet_layers = patches.thread.quiet_layers, ()
        try:
            with modes.only(self._modes if functions else self._modes[:-1]):
                yield
        finally:
            patches.thread.quiet_layers = quiet
            thread.is_seen, thread.is_unseen, thread.has_modes = before

    def show_node(self, gradients: Any) -> None:
        """A hook for one node of a quiet backward pass. Autograd takes the mode off after it."""
        if self.thread.is_unseen:
            modes.put_on(self._modes[:-1])

    @contextlib.contextmanager
    def replaying(self, module: nn.Module) -> Iterator[None]:
        thread = self.thread
        outer = thread.modules, thread.model
        thread.modules, thread.model, thread.repeats_from = [module], self._model_of(module), None
        try:
            with self.seen(), guard.as_the_program():
                yield
        finally:
            thread.modules, thread.model = outer

    def _layer(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """An export would record the frame of a function that is named `forward`."""
        thread = self.thread
        if modes.is_tracing():
            return original(module, *args, **kwargs)
        is_outermost = not (thread.modules or thread.is_unseen) and graph_task() == -1
        with contextlib.ExitStack() as undo:
            if is_outermost and not thread.has_modes:  # The thread is older than the watch.
                undo.enter_context(self.seen())
            elif thread.model and thread.model.is_new(module) and not self.is_profiled:
                thread.model.note(module)
                if thread.is_unseen and self.pace.samples:
                    self.pace.news += 1
                    undo.enter_context(self.seen())
            # Under a function mode these layers would leave their fused path.
            if may_be_fused(module) and not self._settings.every_function:
                if thread.is_unseen and self.pace.checks_lengths:
                    undo.enter_context(self.seen())
                undo.callback(modes.take_off(operators=False))
            thread.modules.append(module)
            undo.callback(thread.modules.pop)
            if is_outermost:
                undo.callback(setattr, thread, "model", None)
                return self._model(module, lambda: original(module, *args, **kwargs), args, kwargs)
            return original(module, *args, **kwargs)

    def _model_of(self, module: nn.Module) -> KnownModel:
        if id(module) not in self.models:
            self.models[id(module)] = KnownModel(module, next(self._numbers))
            weakref.finalize(module, self.models.pop, id(module), None).atexit = False
        return self.models[id(module)]

    def _model(self, module: nn.Module, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        model = self._model_of(module)
        self.thread.model = model
        # A frozen TorchScript module has neither parameters nor a mode.
        is_training = getattr(module, "training", False)
        if not (self.pace.is_steady and self.is_repeating):
            model.refresh(module)
        if not model.layers:  # A loss or a transform is no model.
            return run()
        self.begin_inference(model.number)
        given = (*args, *kwargs.values())
        signature = (model.state(), is_training, switches(), outline(given), *kwargs)
        self._forwards.add(signature)
        sizes = signatures.sizes(given, with_numbers=self.pace.lengths_vary)
        if not patches.thread.depth:
            self.tell("before_forward", module, args, kwargs)
        result = self.run(signature, run, sizes, is_forward=True)
        if not (self.steps.trains and any(x.requires_grad for x in tensors_in(result))):
            if not (is_training and torch.is_grad_enabled()):
                self.end_inference(model.number)
            self.tell("output", module, result)
        return result

    def begin_inference(self, model: int) -> None:
        """Before what may be one. A step of inference lasts until its model is called again."""
        if model in self._inferred:
            self.steps.inferred()
            self._next_step()
        self._stop_if_done()

    def end_inference(self, model: int) -> None:
        self._inferred.add(model)

    def _backward(self, original: Any, /, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        thread = self.thread
        is_nested = self.backward_frame is not None or graph_task() != -1
        if is_nested or thread.is_unseen or modes.is_tracing():
            return original(tensors, *args, **kwargs)
        self._stop_if_done()
        self.backward_frame, self._waiting = sys._getframe(), thread
        try:
            losses = tensors_in(tensors)
            self.tell("loss", losses)
            # Autograd's count of nodes gives away a branch that nothing else has seen.
            count, thread.nodes_before = nodes.count() - thread.nodes_before, nodes.count()
            is_blind = self.pace.is_lean and not (self.pace.was_all_seen or self.pace.lengths_vary)
            self.has_strayed = is_blind and count not in self._node_counts
            if self.has_strayed:
                self._node_counts.add(count)
                self.pace.news += 1
            signature = (frozenset(self._forwards), outline(losses))
            self._forwards.clear()
            self._inferred.clear()
            run = functools.partial(original, tensors, *args, **kwargs)
            sizes = signatures.sizes(tuple(losses), with_numbers=False)
            result = self.run(signature, run, sizes, has_layers=True)
            self.tell("after_backward")
        finally:
            self.backward_frame, self._waiting, self.has_strayed = None, None, False
        self.counted(self.steps.went_backward)
        return result

    def run(
        self,
        signature: Hashable,
        run: Callable[[], Any],
        sizes: tuple[int, ...] = (),
        *,
        has_layers: bool = False,
        is_forward: bool = False,
    ) -> Any:
        pace, thread = self.pace, self.thread
        if patches.thread.depth:
            return run()
        if not thread.has_modes:
            with self.seen():
                return self.run(signature, run, sizes, has_layers=has_layers)
        region = self.enter(signature, sizes, is_model=is_forward)
        # With no gradient and a new length, each line that has other sizes is shown anyway.
        if is_forward and pace.checks_lengths and region.runs > 1 and not torch.is_grad_enabled():
            region.is_quiet = True
        if self.is_profiled:
            if region.runs == 1:
                self.missed[region] = self._place()
        elif not (region.is_quiet and pace.is_steady):
            before, outer, thread.is_seen = pace.news, thread.is_seen, True
            self.missed.pop(region, None)
            try:
                result = run()
            finally:
                thread.is_seen = outer
            region.is_quiet = before == pace.news
            return result
        pace.unseen_runs += 1
        has_layers |= is_forward
        looks_out = is_forward and pace.samples and (pace.checks_lengths or not pace.is_lean)
        shows_functions = looks_out or (has_layers and self._settings.every_function)
        put_back = modes.take_off(functions=not shows_functions)
        thread.is_unseen = True
        if thread.model and not looks_out:
            patches.thread.quiet_layers = thread.model.ran
        try:
            return run()
        finally:
            thread.is_unseen, patches.thread.quiet_layers = False, ()
            put_back()

    def tell(self, event: str, *details: Any) -> None:
        """An observer's own operators would land in the program's profile."""
        if not self.is_profiled:
            with modes.none_at_all():
                for observer in self._observers:
                    getattr(observer, event)(*details)

    def counted(self, count: Callable[[], None]) -> None:
        before = self.steps.taken
        count()
        if self.steps.taken != before:
            self._next_step()

    def _count_step(self) -> None:
        self.watched_steps += self.pace.was_all_seen
        self.step += 1
        self._inferred.clear()

    def _next_step(self) -> None:
        self._count_step()
        self._forwards.clear()
        busy_s = guard.thread.busy_s - self._spent_s()
        self.pace.begin_step(busy_s, is_on_a_gpu=torch.cuda.is_initialized())
        self._ask_observers()

    def _ask_observers(self) -> None:
        with modes.none_at_all():
            answers = [observer.wants(self.step) for observer in self._observers]
        self.pace.is_wanted = self._settings.every_call or any(answers)

    def _stop_if_done(self) -> None:
        """Asked as a region starts, so that the last step has printed all its output."""
        limit = self._settings.steps
        if limit is not None and self.steps.taken >= limit:
            self._end()
