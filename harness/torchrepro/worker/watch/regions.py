"""A model's forward, a `backward()` and an optimizer's step: the parts of a step that repeat.

Under the modes a step is several times slower. So once a region has run without a new call, it runs
with them off, except in the steps that an observer wants. All other code is always seen.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim.optimizer import Optimizer

from torchrepro.shared.logs.watch_log import Settings
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch import modes, patches
from torchrepro.worker.watch.observer import Observer
from torchrepro.worker.watch.patches import Patches
from torchrepro.worker.watch.signatures import KnownModel, outline, switches
from torchrepro.worker.watch.steps import Steps, StepsDone

__tracebackhide__ = True

_FAST_PATHS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
# These visit every parameter in Python, which would cost a short step more than its kernels.
_PARAMETER_LOOPS = (
    (Optimizer, "zero_grad"),
    (nn.Module, "zero_grad"),
    (nn.utils, "clip_grad_norm_"),
    (getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler, "unscale_"),
)
graph_task = getattr(torch._C, "_current_graph_task_id", lambda: -1)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.modules: list[nn.Module] = []
        self.is_unseen = False
        self.updates = 0


class Regions:
    def __init__(self, settings: Settings, observers: Sequence[Observer]) -> None:
        self.step = 0
        self.watched_steps = 0
        self.unseen_runs = 0
        self.new_call_count = 0
        self.was_stopped = False
        self.backward_frame: FrameType | None = None
        self.models: weakref.WeakKeyDictionary[nn.Module, KnownModel] = weakref.WeakKeyDictionary()
        self._settings = settings
        self._observers = observers
        self._steps = Steps()
        self._thread = _Thread()
        self._numbers = itertools.count()
        self._quiet: set[Hashable] = set()
        self._forwards: set[Hashable] = set()
        self._inferred: set[int] = set()
        self._begun = (0, 0)
        self._is_wanted = False

    def start(self, undo: contextlib.ExitStack) -> None:
        self._patches = patch = Patches(undo)
        call = "_call_impl" if hasattr(nn.Module, "_wrapped_call_impl") else "__call__"
        patch.around(nn.Module, call, self._forward)
        patch.around(torch.autograd, "backward", self._backward)
        patch.around(Optimizer, "__init__", self._made_optimizer)
        for owner, name in _PARAMETER_LOOPS:
            patch.around(owner, name, self._parameter_loop)
        kinds = [Optimizer]
        for kind in kinds:
            kinds += kind.__subclasses__()
            if getattr(vars(kind).get("step"), "hooked", False):  # It has instances already.
                self._watch_updates(kind)
        self._ask_observers()

    @property
    def is_unseen(self) -> bool:
        return self._thread.is_unseen

    @property
    def is_inside(self) -> bool:
        return bool(self._thread.modules or self._thread.updates or self.backward_frame)

    def module_name(self) -> str | None:
        stack = self._thread.modules
        model = self.models.get(stack[0]) if stack else None
        if model is None:
            return None
        if id(stack[-1]) not in model.names:
            root = type(stack[0]).__name__
            model.names = {id(each): name for name, each in stack[0].named_modules(prefix=root)}
        return model.names.setdefault(id(stack[-1]), type(stack[-1]).__name__)

    def close(self) -> None:
        if self._inferred:
            self._count_step()

    def _forward(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        thread = self._thread
        if thread.is_unseen:
            return original(module, *args, **kwargs)
        is_outermost = not thread.modules and graph_task() == -1 and not modes.is_tracing()
        # Under a function mode these layers would leave their fused path.
        is_fused = isinstance(module, _FAST_PATHS) and not module.training
        hides = is_fused and not self._settings.every_function
        put_back = modes.take_off(operators=False) if hides else None
        thread.modules.append(module)
        try:
            if is_outermost:
                return self._model(module, lambda: original(module, *args, **kwargs), args, kwargs)
            return original(module, *args, **kwargs)
        finally:
            thread.modules.pop()
            if put_back:
                put_back()

    def _model(self, module: nn.Module, run: Callable[[], Any], *given: Any) -> Any:
        with modes.none_at_all():
            model = self.models.get(module)
            if model is None:
                model = self.models[module] = KnownModel(module, next(self._numbers))
            inputs = outline(given)
            signature = (model.state(), module.training, switches(), inputs)
            if signature not in self._quiet:
                model.refresh(module)
        if not model.parameters:  # A loss or a transform is no model.
            return run()
        if model.number in self._inferred:
            self._steps.inferred()
            self._next_step()
        self._stop_if_done()
        self._forwards.add(signature)
        result = self._region(signature, run, has_layers=True)
        with modes.none_at_all():
            learns = self._steps.trains and any(x.requires_grad for x in tensors_in(result))
            if not learns:
                if not (module.training and torch.is_grad_enabled()):
                    self._inferred.add(model.number)
                for observer in self._observers:
                    observer.output(module, result)
        return result

    def _backward(self, original: Any, /, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        is_nested = self.backward_frame is not None or graph_task() != -1
        if is_nested or self._thread.is_unseen or modes.is_tracing():
            return original(tensors, *args, **kwargs)
        self._stop_if_done()
        self.backward_frame = sys._getframe()
        try:
            with modes.none_at_all():
                losses = tensors_in(tensors)
                signature = (frozenset(self._forwards), outline(losses))
                for observer in self._observers:
                    observer.loss(losses)
            self._forwards.clear()
            self._inferred.clear()
            run = functools.partial(original, tensors, *args, **kwargs)
            result = self._region(signature, run, has_layers=True)
        finally:
            self.backward_frame = None
        self._counted(self._steps.went_backward)
        return result

    def _made_optimizer(self, original: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._steps.made(optimizer)
        self._watch_updates(type(optimizer))

    def _watch_updates(self, kind: Any) -> None:
        if not patches.is_detour(kind.step):
            self._patches.around(kind, "step", self._update)

    def _update(self, original: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        thread = self._thread
        if thread.updates or thread.is_unseen or modes.is_tracing():
            return original(optimizer, *args, **kwargs)
        with modes.none_at_all():
            for observer in self._observers:
                observer.before_update(optimizer)
        thread.updates += 1
        try:
            if any(map(callable, (*args, *kwargs.values()))):  # A closure has regions of its own.
                result = original(optimizer, *args, **kwargs)
            else:
                sizes = tuple(len(group["params"]) for group in optimizer.param_groups)
                signature = (weakref.ref(optimizer), sizes)
                result = self._region(signature, lambda: original(optimizer, *args, **kwargs))
        finally:
            thread.updates -= 1
        with modes.none_at_all():
            for observer in self._observers:
                observer.after_update(optimizer)
        self._counted(lambda: self._steps.updated(optimizer))
        return result

    def _parameter_loop(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._thread.is_unseen or modes.is_tracing():
            return original(*args, **kwargs)
        caller = sys._getframe(2)
        signature = (caller.f_code, caller.f_lineno, len(self.models), self.step > 0)
        return self._region(signature, lambda: original(*args, **kwargs))

    def _region(
        self, signature: Hashable, run: Callable[[], Any], *, has_layers: bool = False
    ) -> Any:
        before = self.new_call_count
        if self._is_wanted or signature not in self._quiet or before != self._begun[0]:
            result = run()
            (self._quiet.add if before == self.new_call_count else self._quiet.discard)(signature)
            return result
        self.unseen_runs += 1
        put_back = modes.take_off(functions=not (has_layers and self._settings.every_function))
        self._thread.is_unseen = True
        try:
            return run()
        finally:
            self._thread.is_unseen = False
            put_back()

    def _counted(self, count: Callable[[], None]) -> None:
        before = self._steps.taken
        count()
        if self._steps.taken != before:
            self._next_step()

    def _count_step(self) -> None:
        self.watched_steps += self.unseen_runs == self._begun[1]
        self.step += 1
        self._inferred.clear()

    def _next_step(self) -> None:
        self._count_step()
        self._forwards.clear()
        self._begun = (self.new_call_count, self.unseen_runs)
        self._ask_observers()

    def _ask_observers(self) -> None:
        with modes.none_at_all():
            answers = [observer.wants(self.step) for observer in self._observers]
        self._is_wanted = self._settings.every_call or any(answers)

    def _stop_if_done(self) -> None:
        """Asked as a region starts, so that the last step has printed all its output."""
        limit = self._settings.steps
        is_main = threading.current_thread() is threading.main_thread()
        if limit is not None and is_main and self._steps.taken >= limit:
            self.end_program()

    def end_program(self) -> NoReturn:
        self.was_stopped = True
        raise StepsDone
