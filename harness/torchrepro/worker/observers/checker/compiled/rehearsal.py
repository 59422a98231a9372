"""One run of a compiled function's own Python, from the program's state and with no trace in it."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import gc
import inspect
import math
import numbers
import random
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import torch

from torchrepro.shared.calls.judgements import Judgement, unchecked
from torchrepro.shared.calls.kernels import Relation
from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.messages.outcomes import Outcome
from torchrepro.worker.backend import flags, isolation
from torchrepro.worker.judge.oracles.formulas import control_flow
from torchrepro.worker.judge.references import placing
from torchrepro.worker.judge.sources.tape import View
from torchrepro.worker.observers.checker.compiled.holders import Changes
from torchrepro.worker.observers.checker.compiled.reachable import Reachable, Refused
from torchrepro.worker.observers.checker.compiled.supervision import Supervisor
from torchrepro.worker.observers.checker.compiled.twins import Twin, TwinSandbox
from torchrepro.worker.ops.tapes import Source, same_generators
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.plain import is_plain
from torchrepro.worker.watch.observer import SourceKind

RESULT = "result"

_MOST_DIFFERENTIATED = 1 << 26
"""In elements. A large model has the gradients of its smaller weights compared."""
_ID = re.compile(r"\d{13}")
_MOST_BRANCHES = 8
"""A loop that reads more values may run until they converge, which rounding decides."""
_PYTHONS_ROUNDING, _UNKNOWN_ROUNDING = 1e-5, 0.05


class Setting:
    """What acts on a call from outside. It is read before the program's modes are put aside."""

    def __init__(self, kind: SourceKind) -> None:
        self.kind = kind
        self.wants_gradients = torch.is_grad_enabled()
        self.autocasts = {e: own for e in ("cpu", "cuda") if (own := flags.autocast(e))}


class Rehearsal:
    def __init__(self, setting: Setting, copied: Collection[bool]) -> None:
        self.sandbox = box = TwinSandbox(copied)
        self.state = Reachable(box.twin, box.refuse)
        box.lend = self.state.lend
        was_exported = setting.kind in (SourceKind.EXPORTED, SourceKind.PACKAGE)
        self.supervisor = Supervisor(self.state, box.refuse, box.read, was_exported)
        self.values: dict[str, Any] = {}
        """What the source returned, stored and wrote."""
        self.as_they_lie: dict[str, torch.Tensor] = {}
        self.upstream: dict[str, View] = {}
        self.totals: dict[str, View] = {}
        self.gradients: dict[int, tuple[str, View | None]] = {}
        """By the id of the program's tensor. These three are the backward pass on the tape."""
        self.hooked: set[str] = set()
        self.has_python_in_backward = False
        self.set_by_hooks: list[tuple[str, Callable[[], Any]]] = []
        self._setting = setting
        self._views: dict[str, View] = {}
        self._with_history: set[str] = set()
        self._touched: dict[str, Callable[[], Any]] = {}
        self._changes: Changes = []

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> str | None:
        """Why it cannot stand for the call, as the rest of a sentence. Inside `isolated`."""
        box = self.sandbox
        try:
            with _leaving_no_trace(), contextlib.ExitStack() as undo:
                undo.callback(self.state.put_back)
                contextvars.copy_context().run(self._run, function, args, kwargs)
        except Refused:
            pass
        except (Exception, SystemExit) as error:
            if str(error).startswith("CUDA error"):
                raise
            return box.refusal or f"raises {type(error).__name__} on copies"
        return box.refusal or self._doubt()

    def release(self) -> None:
        """Its parts refer to each other, and must not keep the program's tensors alive."""
        self.sandbox.release()
        self.state.release()
        self.as_they_lie = {}
        self.values, self._touched, self._changes, self.set_by_hooks = {}, {}, [], []

    def _run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> None:
        state, box = self.state, self.sandbox
        hooks = (v for k, v in vars(torch.nn.modules.module).items() if k.startswith("_global"))
        state.lend((random.random, *hooks), "global_hooks")
        code = function.__code__ if inspect.isfunction(function) else None
        names = [*(code.co_varnames[: code.co_argcount] if code else ())]
        names += [f"argument{at}" for at in range(len(names), len(args))]
        args = [state.lend(each, name) for name, each in zip(names, args)]
        kwargs = {name: state.lend(each, name) for name, each in kwargs.items()}
        function = state.lend(function, "self.function")
        has_fast_path = torch.backends.mha.get_fastpath_enabled()
        with contextlib.ExitStack() as undo:
            for each in (flags.plain_kernels(), isolation.differentiating(), box.running()):
                undo.enter_context(each)
            torch.backends.mha.set_fastpath_enabled(has_fast_path)  # It leaves padding zero.
            undo.enter_context(torch._C._EnableTorchFunction())
            operators = torch._ops.HigherOrderOperator
            plainly = functools.partialmethod(_call_plainly, box)
            undo.enter_context(mock.patch.object(operators, "__call__", plainly))
            with torch.set_grad_enabled(self._setting.wants_gradients), self._autocast():
                result = self.supervisor.run(function, *args, **kwargs)
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                ends = self._note(result)
            if ends and not box.has_run_backward and self._setting.kind is not SourceKind.PACKAGE:
                self._differentiate(ends)

    def _autocast(self) -> contextlib.ExitStack:
        undo = contextlib.ExitStack()
        for device, name in self._setting.autocasts.items():
            undo.enter_context(torch.autocast(device, getattr(torch, name), cache_enabled=False))
        return undo

    def _note(self, result: Any) -> dict[str, torch.Tensor]:
        """Gives the tensors that have a history."""
        box, state, ends = self.sandbox, self.state, {}
        # Only the compiler promises to repeat all that the source does besides.
        # It calls a subclass's overrides less often, as for a tensor's shape.
        owes_effects = self._setting.kind is SourceKind.COMPILED and not box.has_subclasses
        self._changes, self._draws = state.changes() if owes_effects else [], state.draws()
        self._until, self._reads = len(box.tape.steps), box.reads
        self._has_run_backward = box.has_run_backward and owes_effects
        found = {**dict(state.leaves(result, RESULT)), **state.values_at(self._changes)}
        for each in box.twins if owes_effects else ():
            for name, value, real in self._effects_on(each):
                if name not in found:
                    found[name], self._touched[name] = value, real
        for name, value in found.items():
            if self.supervisor.asks_for_ids and _has_an_id(name, value):
                continue
            if isinstance(value, torch.Tensor):
                if not is_plain(value := box.bare(value)):
                    continue
                self._views[name] = box.tape.view(value)
                is_input = any(value is e.own for e in box.twins if not self._is_written(e))
                if value.grad_fn is not None and not is_input:
                    ends[name] = value
                self.as_they_lie[name] = value.detach()
                # A hook may yet write to it in the backward pass.
                value = value.detach().clone() if self._is_an_input(name) else value.detach()
            self.values[name] = value
        self._with_history = set(ends) if owes_effects else set()
        return {} if box.has_subclasses else ends

    def _is_an_input(self, name: str) -> bool:
        return self._views[name].slot in self.sandbox.memory and name in self._touched

    def _is_written(self, twin: Twin) -> bool:
        return self.sandbox.tape.slot_of(twin.own) in self.sandbox.written

    def _effects_on(self, twin: Twin) -> Iterator[tuple[str, Any, Callable[[], Any]]]:
        """One that is only read is compared too, since compiled code might write to it."""
        own, real = twin.own, twin.original
        if twin.has_moved or (self.sandbox.tape.slot_of(own) is not None and not twin.is_shared):
            yield twin.name, own, lambda: real
        if own.is_leaf and own.grad is not twin.grad:
            yield f"{twin.name}.grad", own.grad, lambda: real.grad
        if own.is_leaf and own.requires_grad != real.requires_grad:
            yield f"{twin.name}.requires_grad", own.requires_grad, lambda: real.requires_grad

    def _differentiate(self, ends: Mapping[str, torch.Tensor]) -> None:
        """On the tape, so that the program's own upstream gradients can be put in later."""
        box, calls = self.sandbox, self.supervisor.calls
        twins = [e for e in box.twins if e.leaf.requires_grad and not e.own._backward_hooks]
        written = [storages.identity(e.own) for e in twins if self._is_written(e)]
        if len(set(written)) < len(written) or any(each.requires_grad for each in box.strays):
            return  # Autograd would not know how these are related to the twins.
        twins.sort(key=lambda each: each.leaf.numel())
        while sum(each.leaf.numel() for each in twins) > _MOST_DIFFERENTIATED:
            twins.pop()
        with box.paused():
            given = [box.adopt(e.new_zeros(e.shape)) for e in ends.values()]
        upstream = dict(zip(ends, map(box.tape.view, given)))
        inputs = [*ends.values(), *(each.leaf for each in twins)]
        try:
            found = self.supervisor.run(
                torch.autograd.grad, list(ends.values()), inputs, given, allow_unused=True
            )
        except Exception:  # As a reentrant checkpoint does.
            return
        if box.reads == self._reads and all(each is None or is_plain(each) for each in found):
            views = [None if each is None else box.tape.view(each) for each in found]
            self.upstream, self.totals = upstream, {k: v for k, v in zip(ends, views) if v}
            self.gradients = {
                id(e.original): (e.name, v) for e, v in zip(twins, views[len(ends) :])
            }
            self.hooked = {name for name, each in ends.items() if each._backward_hooks}
            self.has_python_in_backward = self.supervisor.calls > calls
            if not self.supervisor.has_a_checkpoint:  # The compiler recomputes with no Python.
                self.set_by_hooks = self.state.since(self._changes)

    def _doubt(self) -> str | None:
        box = self.sandbox
        if box.is_steered_by_chance:
            return "takes its course from a random or a 16-bit value"
        if self.supervisor.asks_for_ids and self.state.holds_any(
            {id(each.original) for each in box.twins}
        ):
            return "knows tensors by their ids"
        if any(own.tobytes() != real.tobytes() for real, own in self.state.arrays):
            return "writes to a NumPy array"
        written = {storages.identity(e.original) for e in box.twins if self._is_written(e)}
        if written.intersection(map(storages.identity, box.strays)):
            return "reaches a tensor in two ways"
        used = (e.original for e in box.twins if box.tape.slot_of(e.own) is not None)
        if self._has_run_backward and not all(map(_is_a_bare_leaf, used)):
            return "runs a backward pass that leads outside it"
        return None

    @property
    def is_conclusive(self) -> bool:
        """Whether agreeing with it shows that all of the call's values are right."""
        is_loose = self._reads or self.state.arrays or self.sandbox.tape.drawn
        is_loose = is_loose or self.sandbox.has_subclasses
        return not is_loose and bool(self.gradients or not self._with_history)

    def source(self) -> Source:
        box = self.sandbox
        is_read = bool(self._reads or self.state.arrays)
        return Source(box.tape, box.memory, self._views, self._until, is_read)

    def counterparts(self, result: Any) -> dict[str, Any]:
        """Of `values`, after the program's own call."""
        found = {**dict(self.state.leaves(result, RESULT)), **self.state.values_at(self._changes)}
        return {**found, **{name: real() for name, real in self._touched.items()}}

    def judge(self, got: Mapping[str, Any]) -> Judgement:
        draws = zip(self._draws, self.state.draws())
        if any(own != real and real is not None for own, real in draws):
            return unchecked(Reason.GRAPHS_ONLY, "draws Python's random numbers in another order")
        tensors, eager = {}, {}
        for name, want in self.values.items():
            own = got.get(name, _Missing)
            if isinstance(want, torch.Tensor) and isinstance(own, torch.Tensor):
                if name in self._with_history and not own.requires_grad:
                    return _differs(f"{name} requires no gradient, unlike in eager")
                # A second derivative has poles that a tangent never meets.
                is_open = self._setting.kind is SourceKind.TRANSFORM and want.isnan().any()
                if is_plain(own := self.sandbox.bare(own)) and not is_open:
                    tensors[name], eager[name] = self._like(own.detach(), want), want
            elif self._reads <= _MOST_BRANCHES and not self._is_same(own, want):
                return _differs(f"{name} is {_shown(own)}, and in eager {_shown(want)}")
        found = self.source().judge(tensors, eager)
        drawn = {self._views[name].slot for name in tensors} & self.sandbox.tape.drawn
        if drawn and not found.faults and self._setting.kind is SourceKind.PACKAGE:
            return unchecked(Reason.RANDOM)
        if found.outcome.failed and self._reads > _MOST_BRANCHES and self._is_a_loop():
            return unchecked(Reason.GRAPHS_ONLY, "takes its course from rounded values")
        return replace(found, relation=found.relation or Relation.SOURCE) if found.faults else found

    def _is_a_loop(self) -> bool:
        """An optimizer reads numbers too, and does not branch on them."""
        steps = self.sandbox.tape.steps[: self._until]
        tests = (e for e in steps if e.call.traits.gives_number and e.reads[0].dtype is torch.bool)
        return len(list(tests)) > _MOST_BRANCHES

    def _like(self, own: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
        """Under autocast a fused kernel may end in another type. An optimizer's count may move."""
        is_mixed = self._setting.autocasts or self.sandbox.tape.has_halves
        is_free = is_mixed and own.is_floating_point() and want.is_floating_point()
        return own.to(want.device, want.dtype if is_free else own.dtype)

    def _is_same(self, own: Any, want: Any) -> bool:
        own, want = (e.item() if _is_a_number(e) else e for e in (own, want))
        if isinstance(own, torch.Tensor) or isinstance(want, torch.Tensor):
            return False
        if isinstance(own, numbers.Real) and isinstance(want, float):
            limit = _UNKNOWN_ROUNDING if self._reads else _PYTHONS_ROUNDING
            is_close = math.isclose(own, want, rel_tol=limit, abs_tol=limit * bool(self._reads))
            return is_close or (math.isnan(own) and math.isnan(want))
        is_printed = isinstance(want, (str, complex)) and (self._reads or " at 0x" in str(want))
        return bool(own == want or (is_printed and own is not _Missing))


class _Missing:
    pass


def _call_plainly(operator: Any, box: TwinSandbox, /, *args: Any, **kwargs: Any) -> Any:
    if operator.name() == "flex_attention":  # Its plain form holds every score.
        query, key = args[:2]
        if not placing.fits(query.shape[:-1].numel() * key.shape[-2], query.device):
            box.refuse("attends to more keys than fit in memory")
    return control_flow.call_plainly(operator, *args, **kwargs)


def _has_an_id(name: str, value: Any) -> bool:
    return bool(_ID.search(name if isinstance(value, torch.Tensor) else f"{name} {value}"))


def _is_a_number(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and is_plain(value) and not value.dim()


def _shown(value: Any) -> str:
    """It may be posted, so it holds none of the program's text or data."""
    if value is _Missing:
        return "missing"
    is_plain_to_see = value is None or isinstance(value, (int, torch.dtype, torch.Size))
    return str(value) if is_plain_to_see else f"a {type(value).__name__}"


def _differs(detail: str) -> Judgement:
    detail = detail.replace(", and in eager a ", ", and in eager another ")
    return Judgement(Outcome.WRONG, detail=detail, relation=Relation.SOURCE)


def _is_a_bare_leaf(tensor: torch.Tensor) -> bool:
    hooks = (tensor._backward_hooks, getattr(tensor, "_post_accumulate_grad_hooks", None))
    return tensor.is_leaf and not any(hooks)


@contextlib.contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """In the state that belongs to torch."""
    handles = torch.utils.hooks.RemovableHandle
    with same_generators(), contextlib.ExitStack() as undo:
        if gc.isenabled():  # What a finaliser does would be undone too.
            gc.disable()
            undo.callback(gc.enable)
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        undo.callback(setattr, handles, "next_id", handles.next_id)
        yield
