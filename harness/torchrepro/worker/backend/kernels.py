"""Which kernels a step really reached, and in which precision.

The profiler is the one observer that leaves torch's choices alone: a function mode turns the
transformer fast path off, and a dispatch mode reroutes composite operators.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from torchrepro.shared.operators import kernel_names
from torchrepro.shared.operators.kernel_names import FIRST_FACTOR
from torchrepro.worker.backend import flags

_COMPILING = "(dynamo_timed)"
_PRECISIONS = {
    "c10::BFloat16": "bfloat16",
    "c10::Half": "float16",
    "float": "float32",
    "c10::complex<float>": "float32",
    "double": "float64",
    "c10::complex<double>": "float64",
}


@dataclass
class Observed:
    operators: set[str] = field(default_factory=set)
    precisions: set[str] = field(default_factory=set)
    large_products: set[str] = field(default_factory=set)
    """The formats of the matrix products that were large enough for torch to offer to oneDNN."""
    has_compiled: bool = False
    calls: int = 0
    """How many operators ran, counting those inside others."""

    @property
    def kernels(self) -> list[str]:
        return sorted(name for name in self.operators if kernel_names.library_of(name))

    def libraries(self, device: str) -> list[str]:
        found = {library for name in self.operators if (library := kernel_names.library_of(name))}
        # oneDNN's transposed convolution and matrix product have no operator of their own.
        unnamed = kernel_names.hide_a_convolution(self.operators)
        unnamed = unnamed or any(map(_onednn_multiplies, self.large_products))
        if unnamed and device == "cpu" and flags.in_force("cpu")["onednn"]:
            found.add("onednn")
        return sorted(found - {"native"}) or ["native"]

    def formats(self, device: str) -> set[str]:
        """The floating-point formats that the step's operators worked in."""
        if "float32" not in self.precisions or device != "cuda":
            return self.precisions
        in_cudnn = map(self.format_in_cudnn, ("conv", "rnn"))
        return self.precisions | {*in_cudnn, flags.matmul_format(device)}

    def format_in_cudnn(self, operator: str) -> str:
        """The format in which cuDNN's float32 "conv" or "rnn" multiplied, if it ran one."""
        ran = kernel_names.reach_cudnn(operator, self.kernels)
        return "tf32" if ran and flags.uses_tf32(operator) else "float32"


def _onednn_multiplies(precision: str) -> bool:
    if precision == "float32":
        return flags.matmul_format("cpu") != "float32" and _onednn_multiplies("bfloat16")
    short = {"bfloat16": "bf16", "float16": "fp16"}.get(precision)
    if supported := getattr(torch.ops.mkldnn, f"_is_mkldnn_{short}_supported", None):
        return bool(supported())
    # Before torch could be asked, it sent bfloat16 alone, and only with AVX-512.
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        return short == "bf16" and "avx512bw" in file.read(1 << 14)
    return False


class RawProfile(torch.autograd.profiler.profile):
    def _parse_kineto_results(self, *_: Any, **__: Any) -> list[Any]:
        return []  # Older torch would build a Python object for each of a long RNN's events.


@contextlib.contextmanager
def observe() -> Iterator[Observed]:
    """Fill an `Observed` with what runs inside, even if that raises."""
    observed = Observed()
    profile: Any = RawProfile(record_shapes=True)
    profile.__enter__()
    try:
        yield observed
    finally:
        events = finish(profile)
        compiling = [span(each) for each in events if each.name().endswith(_COMPILING)]
        observed.has_compiled = bool(compiling)
        with contextlib.suppress(RuntimeError):
            for event in _outside(compiling, events):
                _note(observed, event)


def finish(profile: Any) -> list[Any]:
    """Stop a profile, and return its events."""
    # After a CUDA fault the profiler may fail too, and the step's own error matters more.
    with contextlib.suppress(RuntimeError):
        profile.__exit__(None, None, None)
        return list(profile.kineto_results.events())
    return []


def span(event: Any) -> tuple[int, int]:
    if hasattr(event, "start_ns"):
        return event.start_ns(), event.start_ns() + event.duration_ns()
    return event.start_us(), event.start_us() + event.duration_us()


def _outside(spans: list[tuple[int, int]], events: list[Any]) -> list[Any]:
    """The compiler traces operators of its own, in formats that the step may never use."""
    reached = -1
    for start, end in sorted(spans, key=lambda each: (each[0], -each[1])):
        if end > reached:
            events = [each for each in events if not start <= span(each)[0] <= end]
            reached = end
    return events


def _note(observed: Observed, event: Any) -> None:
    namespace, _, name = event.name().partition("::")
    if namespace == "aten":
        observed.operators.add(name)
        observed.calls += 1
        if name not in kernel_names.MOVES:
            observed.precisions.update(filter(None, map(_PRECISIONS.get, event.dtypes())))
        if name in FIRST_FACTOR and len(shapes := event.shapes()) > FIRST_FACTOR[name] + 1:
            place = FIRST_FACTOR[name]
            left, right = shapes[place : place + 2]
            columns = right[-1] if len(right) > 1 else 1
            is_small_batch = len(left) == 3 and left[1] * left[2] * columns < 400
            if math.prod(left) * columns > 16**3 and not is_small_batch:
                observed.large_products.add(_PRECISIONS.get(event.dtypes()[place], ""))
