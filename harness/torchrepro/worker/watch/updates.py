"""The regions of an update: an optimizer's step, and the loops over parameters around it."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import Optimizer

from torchrepro.worker.watch import callers, guard, modes, patches
from torchrepro.worker.watch.patches import Patches
from torchrepro.worker.watch.regions import Regions

__tracebackhide__ = True

SCALER: Any = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
# These visit every parameter in Python, which would cost a short step more than its kernels.
_PARAMETER_LOOPS = (
    (Optimizer, "zero_grad"),
    (nn.Module, "zero_grad"),
    (nn.utils, "clip_grad_norm_"),
    (SCALER, "unscale_"),
)


class Updates:
    def __init__(self, regions: Regions, patch: Patches) -> None:
        self._regions, self._steps, self._patches = regions, regions.steps, patch

    def start(self) -> None:
        patch = self._patches
        patch.around(Optimizer, "__init__", self._made_optimizer)
        patch.around(SCALER, "scale", self._scale)
        patch.around(SCALER, "step", self._scaled_update)
        for owner, name in _PARAMETER_LOOPS:
            patch.around(owner, name, self._parameter_loop)
        kinds = [Optimizer]
        for kind in kinds:
            kinds += kind.__subclasses__()
            if getattr(vars(kind).get("step"), "hooked", False):  # It has instances already.
                self._watch_updates(kind)

    def _made_optimizer(self, original: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._steps.made(optimizer)
        self._watch_updates(type(optimizer))

    def _watch_updates(self, kind: Any) -> None:
        if not patches.is_detour(kind.step):
            self._patches.around(kind, "step", self._update)

    def _update(self, original: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        thread = self._regions.thread
        if thread.updates or thread.is_unseen or modes.is_tracing():
            return original(optimizer, *args, **kwargs)
        ready = functools.cache(functools.partial(self._regions.tell, "before_update", optimizer))

        def then_ready(closure: Any) -> Any:
            """Only the closure makes the gradients."""

            def run(*given: Any, **options: Any) -> Any:
                loss = closure(*given, **options)
                guard.attempt("step", ready)
                return loss

            return run if callable(closure) else closure

        thread.updates += 1
        try:
            if any(map(callable, (*args, *kwargs.values()))):  # A closure has regions of its own.
                named = {name: then_ready(each) for name, each in kwargs.items()}
                result = original(optimizer, *map(then_ready, args), **named)
                ready()
            else:
                ready()
                sizes = tuple(len(group["params"]) for group in optimizer.param_groups)
                signature = (weakref.ref(optimizer), sizes)
                result = self._regions.run(signature, lambda: original(optimizer, *args, **kwargs))
        finally:
            thread.updates -= 1
        self._regions.tell("after_update", optimizer)
        self._regions.counted(lambda: self._steps.updated(optimizer))
        return result

    def _scale(self, original: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._regions.has_scaler |= scaler.is_enabled()
        return original(scaler, *args, **kwargs)

    def _scaled_update(
        self, original: Any, scaler: Any, /, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """The loop counts a step that the scaler skips too."""
        before = self._steps.updates
        result = original(scaler, optimizer, *args, **kwargs)
        if self._steps.updates == before:
            self._regions.counted(lambda: self._steps.updated(optimizer))
        return result

    def _parameter_loop(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._regions.thread.is_unseen or modes.is_tracing():
            return original(*args, **kwargs)
        caller = callers.of_the_watch()
        signature = (caller, len(self._regions.models), self._regions.step > 0)
        return self._regions.run(signature, lambda: original(*args, **kwargs))
