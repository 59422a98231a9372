"""Recording each distinct call that the watch shows.

A convolution, a norm or the like is recorded as its public function, with its backward pass, since
`shrink` can name its sizes. Every other call is recorded as a single operator.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from torchrepro.shared.calls.description import Call
from torchrepro.shared.logs import capture_log
from torchrepro.shared.operators.named_axes import FORMS
from torchrepro.worker.backend import isolation
from torchrepro.worker.judge import refusals
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.judge.references import placing
from torchrepro.worker.observers.recorder import whole_functions
from torchrepro.worker.observers.recorder.passes import CallRun, Passes
from torchrepro.worker.ops import descriptions, functions
from torchrepro.worker.ops.arguments import NotRecordable
from torchrepro.worker.tensors.trees import tensors_in
from torchrepro.worker.watch import modes
from torchrepro.worker.watch.observer import LiveCall, Observer, Proceed
from torchrepro.worker.watch.watch import Watch

__tracebackhide__ = True

_MOST_CALLS = 1000
"""Of functions, and of operators. A larger file is slow to collect."""


class Recorder(Observer):
    def __init__(self, watch: Watch, settings: capture_log.CaptureSettings) -> None:
        self._watch = watch
        self._settings = settings
        self._passes = Passes(watch, settings)
        self._started = time.monotonic()
        self._numbers: dict[Hashable, int] = {}
        self._counter = itertools.count()
        self._distinct: collections.Counter[bool] = collections.Counter()
        self._has_seen_nan = False

    def operator(self, call: LiveCall, proceed: Proceed) -> Any:
        if not refusals.computes(call.function) or self._passes.current():
            return proceed()  # It is a view, or a part of a recorded function.
        run = self._seen(self._see_operator, call)
        return self._passes.forward(run, proceed) if run else proceed()

    def function(self, call: LiveCall, proceed: Proceed) -> Any:
        is_whole = call.name in FORMS and not functions.is_overload(call.function)
        run = self._seen(self._see_function, call) if is_whole else None
        if run is None:
            return proceed()
        put_back = modes.take_off()  # Under a mode, some functions choose other operators.
        try:
            result = self._passes.forward(run, proceed)
        finally:
            put_back()
        with torch._C.DisableTorchFunction():
            if run.is_new or self._settings.save_tensors:
                self._inspect(call, run, tensors_in(result))
            self._passes.follow_backward(run, (call.args, call.kwargs), result)
        return result

    def raised(self, error: BaseException) -> None:
        self._passes.program_raised(error)

    def forked(self) -> None:
        self._passes.is_on = False

    def close(self, interrupted: bool) -> None:
        self._passes.is_on = False

    def _seen(self, see: Callable[[LiveCall], CallRun | None], call: LiveCall) -> CallRun | None:
        if not self._passes.is_on:
            return None
        seconds = self._settings.seconds
        if seconds is not None and time.monotonic() - self._started >= seconds:
            self._watch.write_once(capture_log.OutOfTime())
            self._watch.end_program()
        try:
            with torch._C.DisableTorchFunction():
                return see(call)
        except Exception as error:  # Whatever is wrong with the call, torch is the one to say it.
            what = str(error) if isinstance(error, NotRecordable) else "odd arguments"
            self._watch.write_once(capture_log.NotRecorded(f"calls on {what}"))
            return None

    def _see_operator(self, call: LiveCall) -> CallRun | None:
        given = (call.function, call.args, call.kwargs)
        key = descriptions.key(*given)
        if key not in self._numbers and (why := _why_left_out(call)):
            self._watch.write_once(capture_log.NotRecorded(f"{call.name}: {why}"))
            return None
        return self._run_of(call, key, lambda: descriptions.describe(*given, with_values=True))

    def _see_function(self, call: LiveCall) -> CallRun:
        run = self._run_of(call, whole_functions.key(call), lambda: whole_functions.describe(call))
        if self._settings.save_tensors:
            run.values.update(whole_functions.lengths(call))
        return run

    def _run_of(self, call: LiveCall, key: Hashable, describe: Callable[[], Call]) -> CallRun:
        if is_new := key not in self._numbers:
            described = describe()
            self._numbers[key] = next(self._counter)
            self._distinct[described.is_overload] += 1
            is_over_limit = self._distinct[described.is_overload] > _MOST_CALLS
            self._watch.write(capture_log.Recorded(self._numbers[key], described, is_over_limit))
            self._watch.note_new_call()
        device = placing.device_among(tensors_in((call.args, call.kwargs)))
        run = CallRun(self._numbers[key], call.place(), device, is_new)
        if self._settings.save_tensors:
            with self._watch.unseen():
                tensors = descriptions.tensors_of(call.function, call.args, call.kwargs)
                run.values = {name: each.detach() for name, each in tensors.items()}
        return run

    def _inspect(self, call: LiveCall, run: CallRun, outputs: Sequence[torch.Tensor]) -> None:
        if run.is_new:
            layouts = tuple(map(descriptions.layout, outputs))
            self._watch.write(capture_log.Returned(run.call, layouts))
        with contextlib.suppress(RuntimeError), isolation.isolated():
            if not self._has_seen_nan and any(each.isnan().any() for each in outputs):
                inputs = descriptions.tensors_of(call.function, call.args, call.kwargs)
                if all(x.isfinite().all() for name, x in inputs.items() if "mask" not in name):
                    self._has_seen_nan = True
                    self._passes.made_nan(run)


def _why_left_out(call: LiveCall) -> str | None:
    bound = OpCall.bind(call.function, call.args, call.kwargs)
    if bound.traits.needs == "a definite matrix":
        return "it needs a positive definite matrix"
    refusal = refusals.of_call(bound)
    return refusal.unchecked.words if refusal and refusal.unchecked else None
