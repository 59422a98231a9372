"""The dispatch mode that the judge's own are built on, alike on every torch from 1.13."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torchrepro.shared.operators.traits import Kind
from torchrepro.worker.backend import isolation
from torchrepro.worker.judge.calls.op_call import OpCall, describe

_C: Any = torch._C
_LAZY_BITS = [getattr(_C.DispatchKey, e, e) for e in ("Conjugate", "Negative", "ZeroTensor")]


class DispatchMode(TorchDispatchMode):
    """Gives `handle` each operator that computes something on plain tensors."""

    def __init__(self) -> None:
        super().__init__()
        self._is_paused = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch would import its compiler, which takes seconds, to guard this class.

    def handle(self, call: OpCall) -> Any:
        raise NotImplementedError

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(not issubclass(torch.nn.Parameter, each) for each in types):
            return NotImplemented  # A subclass, such as a jagged tensor, turns it into plain calls.
        if describe(func).kind is Kind.VIEW and not _is_composite(func):
            return func(*args, **(kwargs or {}))
        if _is_composite(func):  # Only in inference mode does one arrive whole.
            with self:
                return func.decompose(*args, **(kwargs or {}))
        # Inside a mode torch ignores a tensor's conjugate bit, which kernels' own code relies on.
        with isolation.excluded(_LAZY_BITS, False):
            call = OpCall.bind(func, args, kwargs)
            return isolation.counting_writes(func, args, lambda: self._run(call))

    def _run(self, call: OpCall) -> Any:
        if self._is_paused:
            return call.run()
        if call.operator.is_foreach and call.traits.jumps_in:
            return self._one_by_one(call)
        return self.handle(call)

    def _one_by_one(self, call: OpCall) -> Any:
        """So that its choices line up with those of a device that has no foreach form."""
        single = getattr(torch.ops.aten, call.name + ("_" if call.written else "")).default
        results = [self.handle(OpCall.bind(single, [x], None)) for x in call.arguments["self"]]
        return None if call.written else results


def _is_composite(func: Any) -> bool:
    if not torch.is_inference_mode_enabled() or not hasattr(func, "decompose"):
        return False
    return describe(func).is_aten and describe(func).has_kernel("CompositeImplicitAutograd")
