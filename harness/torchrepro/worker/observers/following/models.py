"""The points at which any two runs of a model meet: its modules, losses, gradients and weights.

No run needs another's values. Once its gradients are noted, each hands its optimizer the same
made-up ones. So all runs have the same weights in every step, and rounding never adds up.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.codec import decode
from torchrepro.shared.logs.meeting_log import (
    Compiled,
    LeftOut,
    MeetingPlan,
    Sketch,
    Stage,
    Uncleared,
    Updated,
)
from torchrepro.worker.backend.isolation import isolated
from torchrepro.worker.judge.compare import precision
from torchrepro.worker.observers.following import model_calls, names, seeds, sketches, tensors
from torchrepro.worker.observers.following.model_calls import ModelCall
from torchrepro.worker.watch import guard, modes, regions, updates
from torchrepro.worker.watch.observer import LiveCall, Observer, Proceed
from torchrepro.worker.watch.patches import Patches, detoured
from torchrepro.worker.watch.watch import Watch

__tracebackhide__ = True

Named = Iterable[tuple[str, Any]]

_FEWEST_STEPS, _MOST_STEPS = 3, 25
"""A warm-up starts at a rate of zero, and an optimizer's state first acts after that."""
_CHEAP_BYTES = 32 << 20
_BYTES_IN_A_STEP, _MOST_BYTES = 24 << 20, 128 << 20
"""Beyond these, only what decides is noted, and no longer the modules that would locate it."""
_MOST_CALLS = 64
"""Of a model, with no backward pass between them."""
_REDUCTIONS = ("all_reduce", "reduce", "reduce_scatter", "reduce_scatter_tensor")


class _Thread(threading.local):
    name: str | None = None
    """Of the module that it is in."""
    call: ModelCall | None = None
    """The latest, unless that was left out."""


class ModelPoints(Observer):
    def __init__(self, watch: Watch, options: Mapping[str, Any]) -> None:
        self._watch, self._plan = watch, decode(MeetingPlan, options)
        self._seeds, self._names, self._thread = seeds.Seeds(watch.rank), names.Names(), _Thread()
        self._numbers = itertools.count()
        self._step = self._bytes = self._bytes_before = self._calls = 0
        self._started: set[str] = set()
        self._weights: set[int] = set()
        self._rates: dict[tuple[str, str], tuple[nn.Module, float]] = {}
        self._stale: list[torch.Tensor] = []
        self._scale = 1.0
        self._has_updated = self._is_updating = self._reduces = self._overflowed = False
        self._gradients_left: object = None
        self._undo = contextlib.ExitStack()
        patch = Patches(self._undo)
        call = "_call_impl" if hasattr(nn.Module, "_wrapped_call_impl") else "__call__"
        patch.around(nn.Module, call, self._module, is_of_layers=True)
        if self._plan.is_in_lockstep:
            return
        patch.around(nn.Module, "compile", self._compile)
        patch.around(updates.SCALER, "scale", self._scaled)
        patch.around(updates.SCALER, "step", self._scaled_update)
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            patch.around(nn.utils, name, self._clip)
        for name in _REDUCTIONS if torch.distributed.is_available() else ():
            patch.around(torch.distributed, name, self._reduction)
        if not self._plan.has_dropout:
            patch.around(nn.functional, "dropout", self._dropout)

    def wants(self, step: int) -> bool:
        """A quiet step would not show its inner modules."""
        return True

    def forked(self) -> None:
        self._seeds.forked()

    def close(self, interrupted: bool) -> None:
        self._undo.close()

    def graph(self, call: LiveCall, proceed: Proceed) -> Any:
        self._watch.write_once(Compiled())
        return proceed()

    def _module(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        thread, proceed = self._thread, functools.partial(original, module, *args, **kwargs)
        if regions.graph_task() != -1 or modes.is_tracing() or torch.utils.data.get_worker_info():
            return proceed()
        if (outer := thread.name) is None:
            self._names.learn(module)
        name = self._names.of(module)
        is_full = self._bytes > min(self._bytes_before + _BYTES_IN_A_STEP, _MOST_BYTES)
        if name is None or name == outer or (outer is not None and is_full):
            return proceed()
        if outer is None:
            self._enter(name, module, args, kwargs)
        call, thread.name = thread.call, name
        source = names.source(names.unwrapped(module))
        about = {"place": self._watch.place(), "source": source, "is_output": outer is None}
        try:
            with isolated():
                again = call.enter(name, (*args, *kwargs.values()), **about) if call else ""
            result = proceed()
        finally:
            thread.name = outer
        if call:
            with isolated():
                call.leave(name, again, result, **about)
        return result

    def _compile(self, original: Any, module: Any, /, *args: Any, **kwargs: Any) -> None:
        """Its calls would no longer pass the method that shows them."""
        original(module, *args, **kwargs)
        compiled = module._compiled_call_impl
        shown = detoured(lambda _, /, *a, **k: compiled(*a, **k), self._module, is_of_layers=True)
        module._compiled_call_impl = functools.partial(shown, module)

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        """The program calls a model, or goes on with its examples in another."""
        self._begin()
        thread, learns = self._thread, module.training and torch.is_grad_enabled()
        with isolated():
            given = model_calls.inputs_of(module, args, kwargs)
            if thread.call and thread.call.goes_on(name, given):
                return
            self._calls += 1
            thread.call, limit = None, not self._watch.regions.steps.trains and self._plan.calls
            if self._calls > (limit or _MOST_CALLS) and (limit or not learns):
                self._watch.write_once(LeftOut(self._step))
                if limit:
                    self._watch.end_program()
                return
            note = functools.partial(self._note, call=next(self._numbers))
            thread.call = ModelCall(note, name, given, torch.is_grad_enabled())

    def _begin(self) -> None:
        """At a model's call or a loss. A step lasts until the first of them after an update."""
        with isolated():
            is_by_hand = self._gradients_left is not None and self._gradients_left != self._probe()
            if is_by_hand:
                self._note_all(Stage.WEIGHTS, self._trained())
            if self._has_updated or is_by_hand:
                self._step, self._bytes_before = self._step + 1, self._bytes
                self._has_updated, self._gradients_left, self._thread.call = False, None, None
                is_dear = self._step >= _FEWEST_STEPS and self._bytes > _CHEAP_BYTES
                last = self._plan.steps or (0 if is_dear else _MOST_STEPS)
                if self._step >= last and not self._plan.is_in_lockstep:
                    self._watch.end_program()
            self._start()

    def _start(self) -> None:
        held = (*self._names.parameters(), *self._names.buffers())
        new = [(name, each) for name, each in held if name not in self._started]
        self._started.update(name for name, each in new if not nn.parameter.is_lazy(each))
        self._note_all(Stage.START, new)
        for name, module in () if self._plan.has_dropout else self._names.modules():
            for key, rate in list(vars(module).items()):
                is_rate = "drop" in (type(module).__name__ if key == "p" else key).lower()
                if is_rate and type(rate) is float and 0 <= rate < 1:
                    self._rates.setdefault((name, key), (module, rate))
                    setattr(module, key, 0.0)

    def _dropout(
        self,
        original: Any,
        /,
        input: Any,
        p: float = 0.5,
        training: bool = True,
        inplace: bool = False,
    ) -> Any:
        if p and training and self._thread.name is not None:
            with isolated():
                self._note(Stage.DROPOUT, torch.tensor(p), self._thread.name, "dropout()")
        return original(input, 0.0, training, inplace)

    def loss(self, losses: Sequence[torch.Tensor]) -> None:
        self._begin()
        call, self._thread.call, self._calls = self._thread.call, None, 0
        with isolated():
            generators = call.generators if call else ""
            left = (sketches.whole(each.grad) for each in self._stale if each.grad is not None)
            if any(each is not None and each.any() for each in left):
                self._watch.write(Uncleared(self._step))
            for (name, key), (module, rate) in () if self._step else self._rates.items():
                self._note(Stage.DROPOUT, torch.tensor(rate * module.training), name, key)
            self._stale = []
            values = [sketches.whole(each) for each in losses if each.numel() == 1]
            if values and values[0] is not None:
                self._note(Stage.LOSS, values[0].sum() / self._scale, "", generators=generators)
        self._scale = 1.0

    def after_backward(self) -> None:
        """With no optimizer, a step ends where the program changes gradients or weights itself."""
        if not self._watch.regions.steps.has_optimizer:
            with isolated():
                self._note_all(Stage.GRADIENT, ((k, v.grad) for k, v in self._trained()))
                self._gradients_left = self._probe()

    def _probe(self) -> object:
        some = [(v, v.grad) for _, v in self._trained() if v.grad is not None][-1:]
        held = (sketches.whole(e) for pair in some for e in pair)
        return [sketches.folded(each[None]) for each in held if each is not None]

    def _trained(self) -> list[tuple[str, torch.Tensor]]:
        return [(name, each) for name, each in self._names.parameters() if each.requires_grad]

    def _named(self, parameters: list[torch.Tensor]) -> list[tuple[str, torch.Tensor]]:
        self._names.learn_parameters(parameters)
        self._start()
        wanted = set(map(id, parameters))
        return [(name, each) for name, each in self._trained() if id(each) in wanted]

    def _clip(self, original: Any, /, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        """Clipping would hide a wrong scale for as long as the gradient is large."""
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        with isolated():
            self._note_all(Stage.UNCLIPPED, ((k, v.grad) for k, v in self._named(parameters)))
        return original(parameters, *args, **kwargs)

    def before_update(self, optimizer: Any) -> None:
        if self._plan.is_in_lockstep:
            return
        with isolated():
            named = self._named(_parameters(optimizer))
            # A fused optimizer unscales the gradients itself, and skips those that overflow.
            scale = getattr(optimizer, "grad_scale", None)
            gradients = ((name, each.grad) for name, each in named)
            self._note_all(Stage.GRADIENT, gradients, 1.0 if scale is None else scale.item())
            if (overflows := getattr(optimizer, "found_inf", None)) is not None:
                self._overflowed = bool(overflows)
                optimizer.grad_scale, optimizer.found_inf = None, torch.zeros_like(overflows)
            # A line search needs the true gradient.
            for _, each in () if isinstance(optimizer, torch.optim.LBFGS) else named:
                if each.grad is not None:
                    sketches.give_gradient(each, self._step)
            self._stale = [each for _, each in named if each.grad is not None][-1:]
            local = (getattr(each, "_local_tensor", each) for _, each in named)
            self._weights = {tensors.memory(each) for each in local if tensors.is_plain(each)}
        self._is_updating, self._reduces = True, False

    def after_update(self, optimizer: Any) -> None:
        self._is_updating, self._has_updated, self._gradients_left = False, True, None
        with isolated():
            self._note_all(Stage.WEIGHTS, self._named(_parameters(optimizer)))
            self._note_all(Stage.BUFFER, self._names.buffers())
        self._watch.write(Updated(self._step, self._watch.place(), self._reduces, self._overflowed))
        self._overflowed = False

    def _reduction(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._reduces = True
        return original(*args, **kwargs)

    def _scaled(self, original: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._scale = scaler.get_scale()
        return original(scaler, *args, **kwargs)

    def _scaled_update(self, original: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A run whose gradients overflow must still take the step that the other run takes."""
        steps = self._watch.regions.steps
        before, result = steps.updates, original(scaler, *args, **kwargs)
        if steps.updates == before:
            self._overflowed = True
            with guard.as_the_program():
                (args[0] if args else kwargs["optimizer"]).step()
        return result

    def _note_all(self, stage: Stage, named: Named, scale: float = 1.0) -> None:
        place = self._watch.place()
        for name, each in () if self._plan.is_in_lockstep else named:
            if each is None:
                self._note(stage, torch.empty(0), name, place=place)
            elif (tensor := sketches.whole(each)) is not None:
                self._note(stage, tensor / scale if scale != 1 else tensor, name, place=place)
            elif stage is not Stage.START:
                self._watch.not_seen(name, Reason.NOT_PLAIN, tensors.kind_of(each))

    def _note(
        self, stage: Stage, tensor: torch.Tensor, name: str, item: str = "", **about: Any
    ) -> None:
        if self._plan.is_in_lockstep and self._bytes > _CHEAP_BYTES and self._step >= _FEWEST_STEPS:
            return
        rows = tensor if about.get("rows") else tensor[None]
        values, has_nan = sketches.folded(rows)
        self._bytes += len(values)
        shape, place = about.pop("shape", tuple(rows.shape[1:])), about.pop("place", None)
        dtype, place = precision.dtype_name(tensor.dtype), place or self._watch.place()
        self._watch.write(
            Sketch(stage, name, item, self._step, shape, dtype, values, has_nan, place, **about)
        )


def _parameters(optimizer: Any) -> list[torch.Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


observer = ModelPoints
