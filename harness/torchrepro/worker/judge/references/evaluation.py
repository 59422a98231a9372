"""Following a program's operators, so that each is computed in float64 and not as it asks."""

from __future__ import annotations

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from torchrepro.shared.operators.traits import Kind
from torchrepro.worker.backend import flags, isolation
from torchrepro.worker.judge.calls.dispatch import DispatchMode
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.noise import choices
from torchrepro.worker.judge.noise.perturbed_runs import PerturbedRuns
from torchrepro.worker.judge.noise.shadows import UNTOUCHED, CannotShadow, Lineage
from torchrepro.worker.judge.oracles import formulas
from torchrepro.worker.tensors.plain import is_strided
from torchrepro.worker.tensors.trees import tensors_in

MOST_CALLS = 30_000


class NeedsTheDevice(BaseException):
    """The program's course depends on its device, so it must run on the cell's own."""


class Evaluation(DispatchMode):
    def __init__(
        self,
        runs: PerturbedRuns,
        *,
        is_off_device: bool,
        before_each: Callable[[], None] | None = None,
        most_calls: int = MOST_CALLS,
    ) -> None:
        super().__init__()
        self.runs = runs
        self.shadows = runs.shadows
        self.operators: set[tuple[str, str]] = set()
        self._is_off_device = is_off_device
        self._before_each = before_each
        self._most_calls = most_calls
        self._calls = 0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            undo.enter_context(flags.on_autocast(self._meet_autocast))
            for name in ("tolist", "numpy"):  # These read memory without calling an operator.
                noting = self._noting_formats(getattr(torch.Tensor, name))
                undo.enter_context(mock.patch.object(torch.Tensor, name, noting))
            with self:
                yield

    def _noting_formats(self, read: Any) -> Any:
        own_thread = threading.get_ident()

        def noted(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != own_thread:
                return read(tensor, *args, **kwargs)
            if tensor.is_floating_point() and is_strided(tensor):
                self.runs.formats_read_by_python |= self.shadows.lineage(tensor).formats
            with self.paused():
                return read(tensor, *args, **kwargs)

        return noted

    def _meet_autocast(self, is_enabled: bool) -> bool:
        if is_enabled:  # Each device casts other operators.
            self.runs.uses_autocast = True
            self._depend_on_device()
        return is_enabled

    def _depend_on_device(self) -> None:
        self.runs.depends_on_device = True
        if self._is_off_device:
            raise NeedsTheDevice

    def handle(self, call: OpCall) -> Any:
        tensors = call.tensors
        layout = call.arguments.get("layout") or torch.strided
        if layout is not torch.strided or not all(map(is_strided, tensors)):
            raise CannotShadow("it uses sparse, nested or quantized tensors")
        if call.traits.is_about_dtypes or call.device.type == "meta":
            return call.run()
        self._calls += 1
        if self._calls > self._most_calls:
            raise CannotShadow(f"it makes over {self._most_calls:,} calls")
        if self._before_each:
            self._before_each()
        if formula := formulas.of(call):
            with isolation.usual_dispatch(), self:
                return formula(call)
        lineage = functools.reduce(operator.or_, map(self.shadows.lineage, tensors), UNTOUCHED)
        if call.kind is Kind.CONSTANT and not call.written:
            return self._constant(call)
        if call.kind is Kind.RANDOM:
            return self._draw(call, lineage)
        if call.traits.gives_number:
            self.runs.formats_read_by_python |= lineage.formats
        self.operators |= choices.operator_and_format(call)
        return self.runs.compute(call, lineage)

    def _constant(self, call: OpCall) -> Any:
        result = call.run()
        if call.traits.is_uninitialised and self.shadows.in_step:
            result.zero_()  # Stale memory would make one run of the reference differ from the next.
        self.shadows.extend(result, UNTOUCHED)
        return result

    def _draw(self, call: OpCall, lineage: Lineage) -> Any:
        """A draw is made in its real dtype, and so gives the very numbers that the cell got."""
        is_seeded = call.arguments.get("generator") is not None
        if is_seeded:
            self._depend_on_device()
        result = call.run()
        is_random = self.shadows.in_step and not is_seeded
        if not call.written and not call.traits.reads_only_shape:
            self.runs.formats_read_by_python |= lineage.formats
        for each in (*tensors_in(result), *call.written):
            self.shadows.take_own_values(each)
            self.shadows.extend(each, lineage | Lineage(is_random=is_random))
        return result
