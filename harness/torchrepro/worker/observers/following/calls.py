"""The points at which two runs meet: functions, a library's layers, losses and updates.

Operators are no such points. Two releases make one function of different operators, but give the
same Python code the same function to call.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from torchrepro.shared.logs.lockstep_log import LocatedCall, LockstepPlan, Part
from torchrepro.shared.operators.table import traits_of
from torchrepro.shared.operators.traits import Family, Kind
from torchrepro.worker.backend.isolation import isolated
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.observers.following import locations, operators, seeds, tensors
from torchrepro.worker.observers.following.gradients import Edge
from torchrepro.worker.observers.following.operators import CallSpan
from torchrepro.worker.observers.following.roles import SyncPoint
from torchrepro.worker.observers.following.trace import ProcessTrace
from torchrepro.worker.watch import modes, regions
from torchrepro.worker.watch.observer import LiveCall, Observer, Proceed
from torchrepro.worker.watch.patches import Patches
from torchrepro.worker.watch.watch import Watch

__tracebackhide__ = True

Tensors = dict[str, torch.Tensor]

_READERS = ("numpy", "tolist", "__array__", "__reduce_ex__", "__dlpack__")
"""They hand values to the program with no operator."""
_LARGEST_TABLE = 1 << 16
"""A larger tensor is not compared whole each time that a row of it is read or written."""
_OPTIONS = (int, float, complex, str, slice, torch.dtype)


class Following(Observer):
    def __init__(self, watch: Watch, plan: LockstepPlan) -> None:
        self._watch, self._plan = watch, plan
        self._trace = ProcessTrace(watch, plan)
        self._span: CallSpan | None = None
        self._layers: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._update_key = ""
        self._seeds = seeds.Seeds(watch.rank)
        self._undo = contextlib.ExitStack()
        call = "_call_impl" if hasattr(nn.Module, "_wrapped_call_impl") else "__call__"
        Patches(self._undo).around(nn.Module, call, self._layer)

    def wants(self, step: int) -> bool:
        self._trace.gradients.forget_leaves()
        return True

    def forked(self) -> None:
        self._trace, self._span = ProcessTrace(self._watch, self._plan), None
        self._seeds.forked()

    def close(self, interrupted: bool) -> None:
        self._undo.close()
        self._trace.close()

    def operator(self, call: LiveCall, proceed: Proceed) -> Any:
        # Autograd's own threads are dummies to Python. The program's others keep no order.
        kinds: Any = (threading._MainThread, threading._DummyThread)  # type: ignore[attr-defined]
        is_ours = isinstance(threading.current_thread(), kinds)
        if not is_ours or not hasattr(call.function, "_schema"):
            return proceed()
        invocation = OpCall.bind(call.function, call.args, call.kwargs)
        if invocation.kind is Kind.VIEW:
            return proceed()
        return operators.run(self._trace, self._span, invocation, proceed)

    def function(self, call: LiveCall, proceed: Proceed) -> Any:
        if not self._is_open() or (location := locations.current()).is_in_algorithm:
            return proceed()
        with torch._C.DisableTorchFunction():
            given = tensors.of_arguments(call.args, call.kwargs)
            is_table = any(each.numel() > _LARGEST_TABLE for each in given.values())
        if is_table and traits_of(call.name).family is Family.INDEXING:
            return proceed()
        return self._follow(call.name, location, given, _options(call.args, call.kwargs), proceed)

    def loss(self, losses: Sequence[torch.Tensor]) -> None:
        found = tensors.named(losses[0] if len(losses) == 1 else losses, "loss")
        self._meet_own(self._trace.key("loss"), Part.LOSS, "backward", found)

    def before_update(self, optimizer: Any) -> None:
        name, weights = f"{type(optimizer).__name__}.step", _weights(optimizer)
        self._update_key = key = self._trace.key(name)
        found = dict(weights)
        for each, weight in weights.items():
            found.update(tensors.named(weight.grad, f"gradient of {each}"))
        self._meet_own(key, Part.INPUT, name, found)

    def after_update(self, optimizer: Any) -> None:
        name, weights = f"{type(optimizer).__name__}.step", _weights(optimizer)
        key = self._update_key
        self._meet_own(f"{key}.weights", Part.WEIGHTS, name, weights, before=key)
        state = {each: optimizer.state.get(weight) for each, weight in weights.items()}
        site = self._trace.locate(name)
        found = tensors.named(state, "state")
        self._trace.meet(SyncPoint(f"{key}.state", Part.RESULT, site, found, decides=False))

    def _is_open(self) -> bool:
        is_main = threading.current_thread() is threading.main_thread()
        return is_main and self._span is None and self._watch.regions.backward_frame is None

    def _meet_own(
        self, key: str, part: Part, operator: str, found: Tensors, before: str | None = None
    ) -> None:
        if threading.current_thread() is threading.main_thread():
            site = self._trace.locate(operator)
            self._trace.meet(SyncPoint(key, part, site, found, True, is_own=True, before=before))

    def _layer(self, original: Any, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """A library's layer may change its inner calls, but not what it gives the user's code."""
        proceed = functools.partial(original, layer, *args, **kwargs)
        if not self._is_open() or modes.is_tracing() or locations.is_users_layer(layer):
            return proceed()
        location, name = locations.current(), type(layer).__name__
        is_fused = isinstance(layer, regions._FAST_PATHS) and not layer.training
        if location.caller and not is_fused:
            return proceed()
        with self._watch.unseen():
            given = tensors.of_arguments(args, kwargs)
            if is_fused or layer not in self._layers:  # Later, the optimizer's step has met them.
                self._layers.add(layer)
                for each, weight in layer.named_parameters():
                    given.update(tensors.named(weight, each))
        if is_fused:  # Its functions are not shown, so it is followed as one.
            return self._follow(name, location, given, _options(args, kwargs), proceed)
        key = self._trace.key(location.line, name)
        self._meet_own(key, Part.INPUT, name, given)
        result = proceed()
        with self._watch.unseen():
            found = tensors.named(result, "result")
        self._meet_own(f"{key}.result", Part.RESULT, name, found)
        return result

    def _follow(
        self,
        name: str,
        location: locations.SourceLocation,
        given: Tensors,
        options: str,
        proceed: Proceed,
    ) -> Any:
        trace, is_own = self._trace, location.caller is None
        if trace.peer.has_ended():
            self._watch.end_program()
        with torch._C.DisableTorchFunction():
            shapes = tuple((each, tuple(tensor.shape)) for each, tensor in given.items())
            edges = Edge.all_of(given) if torch.is_grad_enabled() else {}
        # The user's code is the same on both stacks. A library's call is known by its arguments.
        identity = (
            (location.line, name)
            if is_own
            else (location.line, name, location.caller, shapes, options)
        )
        key = trace.key(*identity)
        site: Callable[[], LocatedCall] = functools.cache(functools.partial(trace.locate, name))

        def begin() -> bool:
            return trace.meet(SyncPoint(key, Part.INPUT, site(), given, is_own, is_own))

        self._span = span = CallSpan(f"{key}.result", begin)
        try:
            if name in _READERS:
                span.start()
            result = proceed()
        finally:
            self._span = None
        if span.has_same_inputs is None:
            return result
        with isolated():
            found = tensors.named(result, "result")
            for each, tensor in given.items():
                is_written = tensors.memory(tensor) in span.written
                if is_written and not any(tensor is other for other in found.values()):
                    found[each] = tensor
            learns = any(each.requires_grad for each in found.values())
            for each, edge in edges.items() if learns else ():
                trace.gradients.read(edge, key, site(), each, is_own=is_own)
        is_same = span.has_same_inputs
        trace.meet(
            SyncPoint(
                span.result_key,
                Part.RESULT,
                site(),
                found,
                is_same,
                is_own,
                span.draws,
                options,
            )
        )
        trace.timings.add((location.line, name, shapes), site, span.stopwatch)
        return result


def _weights(optimizer: Any) -> Tensors:
    found: Tensors = {}
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    for number, weight in enumerate(weights):
        found.update(tensors.named(weight, f"parameter {number}"))
    return found


def _options(args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """Without those that are off, as an option is that a later release adds."""
    pairs = (
        (name, _words(value)) for name, value in (*enumerate(args, 1), *sorted(kwargs.items()))
    )
    return ", ".join(f"{name}={words}" for name, words in pairs if words)


def _words(value: object) -> str:
    if isinstance(value, (tuple, list)):
        inner = ", ".join(filter(None, map(_words, value[:16])))
        return inner and f"[{inner}]"
    if isinstance(value, slice):
        return f"{_words(value.start)}:{_words(value.stop)}:{_words(value.step)}"
    if isinstance(value, float):
        return f"{value:.12g}"
    return str(value) if isinstance(value, _OPTIONS) and value is not False else ""
