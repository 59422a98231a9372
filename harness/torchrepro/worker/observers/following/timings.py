"""How long each of the program's calls takes, and which backend runs it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torchrepro.shared.logs.lockstep_log import CallTimes, LocatedCall
from torchrepro.shared.operators.traits import Family
from torchrepro.worker.backend.kernels import Observed
from torchrepro.worker.judge.calls.op_call import OpCall
from torchrepro.worker.observers.following import store

_MOST_SAMPLES = 25
_MOST_CALLS = 2000
_C: Any = torch._C


class Stopwatch:
    """Only the operators are timed, and not the following that goes on between them."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.kernels: set[str] = set()
        self.device = "cpu"

    def run(self, call: OpCall, proceed: Callable[[], Any]) -> Any:
        card = next((each.device for each in call.tensors if each.is_cuda), None)
        if card:
            self.device = "cuda"
            torch.cuda.synchronize(card)
        started = time.perf_counter()
        result = proceed()
        if card:
            torch.cuda.synchronize(card)
        self.seconds += time.perf_counter() - started
        self.kernels.add(_kernel(call))
        return result


def _kernel(call: OpCall) -> str:
    """A convolution chooses its backend below the dispatcher, so torch is asked for it."""
    if call.traits.family is Family.CONVOLUTION and not call.traits.is_backward:
        with contextlib.suppress(AttributeError, RuntimeError, TypeError):
            return str(_C._select_conv_backend(*call.arguments.values()).name.lower())
    return call.name


class Timings:
    def __init__(self) -> None:
        self._found: dict[object, tuple[LocatedCall, tuple[str, ...], list[float]]] = {}

    def add(self, identity: object, site: Callable[[], LocatedCall], watch: Stopwatch) -> None:
        if identity not in self._found:
            if len(self._found) == _MOST_CALLS:
                return
            backend = Observed(operators=watch.kernels).libraries(watch.device)
            self._found[identity] = (site(), tuple(backend), [])
        samples = self._found[identity][2]
        if len(samples) < _MOST_SAMPLES:
            samples.append(watch.seconds)

    def __iter__(self) -> Iterator[CallTimes]:
        for identity, (site, backend, samples) in self._found.items():
            yield CallTimes(store.digest(identity), site, backend, tuple(samples))
