"""The points at which two runs meet: functions, a library's layers, losses and updates.

Operators are no such points. Two releases make one function of different operators, but give the
same Python code the same function to call.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from torchrepro.shared.calls.reasons import Reason
from torchrepro.shared.codec import decode
from torchrepro.shared.logs.lockstep_log import LocatedCall, LockstepPlan, NoWork, Part
from torchrepro.shared.operators.table import traits_of
from torchrepro.shared.operators.traits import Family, Kind
from torchrepro.worker.backend.isolation import isolated
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.observers.following import locations, operators, seeds, tensors
from torchrepro.worker.observers.following.gradients import Edge
from torchrepro.worker.observers.following.locations import SourceLocation
from torchrepro.worker.observers.following.operators import CallSpan
from torchrepro.worker.observers.following.roles import SyncPoint
from torchrepro.worker.observers.following.trace import ProcessTrace, UnorderedTrace
from torchrepro.worker.ops.kernels.identities import KernelKind
from torchrepro.worker.watch import modes, regions
from torchrepro.worker.watch.observer import LiveCall, LiveKernel, Observer, Proceed
from torchrepro.worker.watch.patches import Patches
from torchrepro.worker.watch.watch import Watch

__tracebackhide__ = True

Tensors = dict[str, torch.Tensor]

_READERS = ("item", "numpy", "tolist", "__array__", "__reduce_ex__", "__dlpack__", "__repr__")
"""They hand values to the program, most of them with no operator."""
_LARGEST_TABLE = 1 << 16
"""A larger tensor is not compared whole each time that a row of it is read or written."""
_OPTIONS = (int, float, complex, str, slice, torch.dtype)


class _Thread(threading.local):
    span: CallSpan | None = None
    update_key = ""


class Following(Observer):
    def __init__(self, watch: Watch, plan: LockstepPlan) -> None:
        self._watch, self._plan = watch, plan
        self._start()
        self._layers: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._seeds = seeds.Seeds(watch.rank)
        self._undo = contextlib.ExitStack()
        call = "_call_impl" if hasattr(nn.Module, "_wrapped_call_impl") else "__call__"
        Patches(self._undo).around(nn.Module, call, self._layer)

    def _start(self) -> None:
        self._ordered = ProcessTrace(self._watch, self._plan)
        self._unordered = UnorderedTrace(self._watch, self._plan)
        self._thread = _Thread()

    @property
    def _trace(self) -> ProcessTrace:
        return self._unordered if locations.is_unordered() else self._ordered

    def wants(self, step: int) -> bool:
        self._ordered.gradients.forget_leaves()
        return True

    def forked(self) -> None:
        self._start()
        self._seeds.forked()

    def close(self, interrupted: bool) -> None:
        self._undo.close()
        self._ordered.close()
        self._unordered.close()

    def operator(self, call: LiveCall, proceed: Proceed) -> Any:
        if not hasattr(call.function, "_schema"):
            return proceed()
        invocation = OpCall.bind(call.function, call.args, call.kwargs)
        if invocation.kind is Kind.VIEW:
            return proceed()
        return operators.run(self._trace, self._thread.span, invocation, proceed)

    def function(self, call: LiveCall, proceed: Proceed) -> Any:
        if not self._is_open() or (location := locations.current()).is_in_algorithm:
            return proceed()
        with torch._C.DisableTorchFunction():
            given = tensors.of_arguments(call.args, call.kwargs)
            is_table = any(each.numel() > _LARGEST_TABLE for each in given.values())
            if call.name in _READERS and not given and location.caller is None:
                self._note_unread(call)
        # Other threads may be writing other rows of the same tensor.
        is_shared = call.name == "__setitem__" and locations.is_unordered()
        if is_shared or (is_table and traits_of(call.name).family is Family.INDEXING):
            return proceed()
        return self._follow(call.name, location, given, _options(call.args, call.kwargs), proceed)

    def kernel(self, call: LiveKernel, proceed: Proceed) -> Any:
        """A Function may make its result and its inputs' gradients with no call of torch's."""
        if call.kind is not KernelKind.FUNCTION or not self._is_open():
            return proceed()
        trace, location = self._trace, locations.current()
        given, is_own = tensors.of_arguments(call.args, call.kwargs), location.caller is None
        key = trace.call_key(given.values(), location.line, call.name)
        for each, edge in Edge.all_of(given).items() if call.wants_gradients else ():
            if trace is self._ordered or edge.node:
                trace.gradients.read(edge, key, trace.locate(call.name), each, is_own=is_own)
        result = proceed()
        if is_own:
            self._meet_own(key, Part.RESULT, call.name, tensors.named(result, "result"))
        return result

    def loss(self, losses: Sequence[torch.Tensor]) -> None:
        found = tensors.named(losses[0] if len(losses) == 1 else losses, "loss")
        self._meet_own(self._trace.call_key(found.values(), "loss"), Part.LOSS, "backward", found)

    def before_update(self, optimizer: Any) -> None:
        name, weights = f"{type(optimizer).__name__}.step", _weights(optimizer)
        self._thread.update_key = key = self._trace.call_key(weights.values(), name)
        found = dict(weights)
        for each, weight in weights.items():
            found.update(tensors.named(weight.grad, f"gradient of {each}"))
        self._meet_own(key, Part.INPUT, name, found)

    def after_update(self, optimizer: Any) -> None:
        name, weights = f"{type(optimizer).__name__}.step", _weights(optimizer)
        key = self._thread.update_key
        self._meet_own(f"{key}.weights", Part.WEIGHTS, name, weights, before=key)
        state = {each: optimizer.state.get(weight) for each, weight in weights.items()}
        site = self._trace.locate(name)
        found = tensors.named(state, "state")
        self._trace.meet(SyncPoint(f"{key}.state", Part.RESULT, site, found, decides=False))

    def _is_open(self) -> bool:
        is_forward = self._watch.regions.backward_frame is None or locations.is_unordered()
        return is_forward and self._thread.span is None and not locations.is_autograds_thread()

    def _note_unread(self, call: LiveCall) -> None:
        """The program reads a tensor of a kind whose values cannot be stored."""
        if call.args and isinstance(call.args[0], torch.Tensor) and not call.args[0].is_meta:
            self._watch.not_seen(call.name, Reason.NOT_PLAIN, tensors.kind_of(call.args[0]))

    def _meet_own(
        self, key: str, part: Part, operator: str, found: Tensors, before: str | None = None
    ) -> None:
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
            # After its first call, the optimizer's step has met its weights.
            if is_fused or layer not in self._layers or locations.is_unordered():
                self._layers.add(layer)
                for each, weight in layer.named_parameters():
                    given.update(tensors.named(weight, each))
        if is_fused:  # Its functions are not shown, so it is followed as one.
            return self._follow(name, location, given, _options(args, kwargs), proceed)
        key = self._trace.call_key(given.values(), location.line, name)
        self._meet_own(key, Part.INPUT, name, given)
        result = proceed()
        with self._watch.unseen():
            found = tensors.named(result, "result")
        self._meet_own(f"{key}.result", Part.RESULT, name, found)
        return result

    def _follow(
        self, name: str, location: SourceLocation, given: Tensors, options: str, proceed: Proceed
    ) -> Any:
        trace, is_own = self._trace, location.caller is None
        is_ordered = trace is self._ordered
        if trace.peer.has_ended():
            self._watch.end_program()
        with torch._C.DisableTorchFunction():
            shapes = tuple((each, tuple(tensor.shape)) for each, tensor in given.items())
            edges = Edge.all_of(given) if torch.is_grad_enabled() else {}
        # The user's code is the same on both stacks. A library's call is known by its arguments.
        is_known = is_own and is_ordered
        identity = (location.line, name, *(() if is_known else (location.caller, shapes, options)))
        # A call that runs no operator keeps its place in the order, and costs no hashing.
        early = trace.key(*identity) if is_ordered else None
        site = functools.cache(functools.partial(trace.locate, name))

        def begin() -> tuple[str, bool]:
            key = early or trace.call_key(given.values(), *identity)
            is_read = name in _READERS and not is_own
            point = SyncPoint(key, Part.INPUT, site(), given, is_own, is_own, is_read=is_read)
            return key, trace.meet(point)

        self._thread.span = span = CallSpan(begin)
        try:
            if name in _READERS:
                span.start()
            result = proceed()
        finally:
            self._thread.span = None
        if span.has_same_inputs is None:
            self._note_no_work(trace, site() if is_own else None, None if given else result)
            return result
        with isolated():
            found = tensors.named(result, "result")
            for each, tensor in given.items():
                is_written = tensors.memory(tensor) in span.written
                if is_written and not any(tensor is other for other in found.values()):
                    found[each] = tensor
            learns = any(each.requires_grad for each in found.values())
            for each, edge in edges.items() if learns else ():
                if is_ordered or edge.node:  # Any thread's backward pass may reach a leaf.
                    trace.gradients.read(edge, span.key, site(), each, is_own=is_own)
        point = SyncPoint(span.result_key, Part.RESULT, site(), found, span.has_same_inputs, is_own)
        trace.meet(replace(point, draws=span.draws, options=options))
        trace.timings.add((location.line, name, shapes), site, span.stopwatch)
        return result

    def _note_no_work(self, trace: ProcessTrace, own: LocatedCall | None, made: Any) -> None:
        """What a function `made` from no tensor is data, whatever lay in its memory before."""
        if own:
            self._watch.write_once(NoWork(own.operator, own.place.line))
        with torch._C.DisableTorchFunction():
            for each in tensors.named(made, "result").values():
                trace.provenances.agreed(each)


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


def observer(watch: Watch, options: Mapping[str, Any]) -> Following:
    return Following(watch, decode(LockstepPlan, options))
