"""Running foreign code again, so that it can reach nothing but copies.

A collective, or a write to any other tensor, is refused before it happens.
"""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn
from unittest import mock

import torch

from torchrepro.shared.operators.traits import Kind
from torchrepro.worker.backend import flags, isolation
from torchrepro.worker.judge.calls.dispatch import DispatchMode
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.compare import precision
from torchrepro.worker.judge.kernels import triton_launches
from torchrepro.worker.tensors import storages
from torchrepro.worker.tensors.plain import is_plain
from torchrepro.worker.tensors.trees import map_tensors, tensors_in

MARGIN_BYTES = 1 << 14
"""A tile of 4,096 float32 values that starts at a tensor's last element still ends inside it."""
_MOST_GUARDED_BYTES = 1 << 28
"""A guard keeps its tensor alive, which a loop over chunks could not afford for all of them."""
_WRITES_ELSEWHERE = "writes to a tensor that is not among its arguments"


class SideEffect(Exception):
    """Its text is the rest of a sentence about the kernel."""


def unless_refused(run: Callable[[], Any]) -> Any:
    """A kernel owes nothing for a call that it refuses, and that the program did not make."""
    try:
        return run()
    except SideEffect:
        raise
    except Exception as error:
        if str(error).startswith("CUDA error"):
            raise
        return None


def filling(dtype: torch.dtype, is_poison: bool) -> float:
    """A whole number may be used as an index, so its poison is only 1."""
    return (math.nan if precision.is_float(dtype) else 1) if is_poison else 0


class Sandbox(DispatchMode):
    def __init__(
        self, own: Iterable[torch.Tensor], *, fresh: bool, margins: bool, choice: int | None
    ) -> None:
        """`fresh` and `margins` say which memory is poisoned. The rest holds zeros."""
        super().__init__()
        self.is_opaque = False
        """Whether any of its work was not done by torch's operators."""
        self.configurations = 0
        """The most that any of its autotuners has."""
        self.dtypes: set[torch.dtype] = set()
        self.guards: list[storages.GuardBytes] = []
        self._own = set(map(storages.identity, own))
        self._poisons_fresh, self._poisons_margins, self._choice = fresh, margins, choice
        self._guarded_bytes = 0
        self._undo = contextlib.ExitStack()
        self._learns_elsewhere, self._thread = False, threading.get_ident()
        self._refusal: str | None = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        try:
            hooks = triton_launches.intercepted(self._launch, self._tune)
            with hooks, flags.uncompiled(), self._undo, self:
                backward = functools.partial(self._backward, torch.autograd.backward)
                self._undo.enter_context(mock.patch.object(torch.autograd, "backward", backward))
                yield
        finally:
            if self._refusal:  # The kernel may have caught the error, or wrapped it.
                raise SideEffect(self._refusal)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if args and result is args[0] and is_plain(result):  # `torch.tensor` shows itself so.
            self._own.add(storages.identity(result))
        return result

    def handle(self, call: OpCall) -> Any:
        if call.traits.is_collective:
            self._refuse("communicates")
        if call.arguments.get("generator") is not None:
            self._refuse("draws from a generator of its own")
        if (call.kind is Kind.RANDOM or call.draws_dropout) and flags.are_generators_held():
            self._refuse("draws random numbers beside other threads")
        if not all(map(self._is_own, call.written)):
            self._refuse(_WRITES_ELSEWHERE)
        self._learns_elsewhere |= any(e.requires_grad and not self._is_own(e) for e in call.tensors)
        result = self._enter(call) if call.traits.is_custom else call.run()
        if (call.traits.is_uninitialised or call.kind is Kind.CONSTANT) and not call.written:
            result = map_tensors(lambda e: self._with_margin(e, call), result)
        made = list(filter(is_plain, tensors_in(result)))
        self._own.update(map(storages.identity, made))
        self.dtypes.update(each.dtype for each in made)
        return result

    def _backward(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """It would reach the program's weights and their hooks, with no write to show for it."""
        if self._learns_elsewhere and threading.get_ident() == self._thread:
            self._refuse("adds to the gradient of a tensor that is not among its arguments")
        return original(*args, **kwargs)

    def _refuse(self, words: str) -> NoReturn:
        self._refusal = words
        raise SideEffect(words)

    def _is_own(self, tensor: torch.Tensor) -> bool:
        return is_plain(tensor) and storages.identity(tensor) in self._own

    def _enter(self, call: OpCall) -> Any:
        """Straight to a custom operator's kernel, so that this mode stays on inside it."""
        self.is_opaque = True
        backend = getattr(torch._C.DispatchKey, call.device.type.upper())
        keys = torch._C.DispatchKeySet(backend)
        with self:
            return call.run(lambda *a, **k: call.operator.function.redispatch(keys, *a, **k))

    def _with_margin(self, made: torch.Tensor, call: OpCall) -> torch.Tensor:
        """Only after it, since code may rely on a new tensor's offset of 0."""
        if not (is_plain(made) and made.numel()) or call.arguments.get("pin_memory"):
            return made
        count = storages.span(made).stop // made.element_size()
        size = count + MARGIN_BYTES // made.element_size()
        memory = made.new_full((size,), filling(made.dtype, self._poisons_margins))
        own = made.new_empty(0).set_(storages.of(memory), 0, made.shape, made.stride())
        if call.traits.is_uninitialised:
            memory[:count] = filling(made.dtype, self._poisons_fresh)
        else:
            own.copy_(made)
        self._guarded_bytes += size * made.element_size()
        if self._poisons_margins and self._guarded_bytes <= _MOST_GUARDED_BYTES:
            self.guards.append(storages.GuardBytes([memory[:count]]))
        return own

    def _launch(self, original: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Nothing says which tensors a launch writes, so it gets copies of those from outside."""
        self.is_opaque = True
        with isolation.without_modes():
            given = tensors_in((args, kwargs))
            self.dtypes.update(each.dtype for each in given)
            outside = {id(each): each for each in given if not self._is_own(each)}
            copy = storages.copier(outside.values())
            copies = {key: copy(each) for key, each in outside.items()}
            if copies:
                args, kwargs = map_tensors(lambda e: copies.get(id(e), e), (args, kwargs))
            result = original(kernel, *args, **kwargs)
            if not all(storages.is_equal(copies[key], each) for key, each in outside.items()):
                self._refuse(_WRITES_ELSEWHERE)
        return result

    def _tune(self, original: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.configurations = max(self.configurations, len(tuner.configs))
        result = original(twin := triton_launches.untimed(tuner, self._choice), *args, **kwargs)
        # Its caller may ask for the block size that was used.
        self._undo.enter_context(
            mock.patch.object(tuner, "best_config", twin.best_config, create=True)
        )
        return result
