"""Which kernels a step really reached, and in which precision.

The profiler is the one observer that leaves torch's choices alone: a function mode turns the
transformer fast path off, and a dispatch mode reroutes composite operators.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from torchrepro.worker.backend import flags

_LIBRARIES = {
    "cudnn": re.compile(r"cudnn"),
    "onednn": re.compile(r"mkldnn"),
    "nnpack": re.compile(r"nnpack"),
    "flash": re.compile(r"flash_attention"),
    "efficient": re.compile(r"efficient_attention"),
    "fastpath": re.compile(r"_native_multi_head_attention|_transformer_encoder_layer_fwd"),
    "native": re.compile(
        r"slow_conv|conv_depthwise|native_\w+_norm|_thnn_fused|grid_sampler_\dd|^_ctc_loss"
        r"|_pool\dd|attention_math|^upsample|^reflection_pad|^affine_grid|_weight_norm"
    ),
}
_NOT_KERNELS = re.compile(r"^_use_|_available$|is_acceptable|flatten_weight|init_dropout")
_MOVES = {"to", "_to_copy", "copy_", "empty_strided", "detach", "type_as", "as_strided"}
_TF32_KERNELS = re.compile(r"cudnn_(convolution|rnn)")
_PRECISIONS = {
    "c10::BFloat16": "bfloat16",
    "c10::Half": "float16",
    "float": "float32",
    "c10::complex<float>": "float32",
    "double": "float64",
    "c10::complex<double>": "float64",
}
COARSEST_FIRST = ("bfloat16", "float16", "tf32", "float32", "float64")


@dataclass
class Observed:
    operators: set[str] = field(default_factory=set)
    precisions: set[str] = field(default_factory=set)

    @property
    def kernels(self) -> list[str]:
        return sorted(name for name in self.operators if _library(name))

    def libraries(self, device: str) -> list[str]:
        found = {library for name in self.operators if (library := _library(name))}
        # oneDNN's transposed convolution is a direct call, with no operator of its own.
        unnamed = "_convolution" in self.operators and not any("conv" in k for k in self.kernels)
        if unnamed and device == "cpu" and flags.in_force("cpu")["onednn"]:
            found.add("onednn")
        return sorted(found - {"native"}) or ["native"]

    def precision(self, device: str, outputs: Iterable[torch.Tensor]) -> str:
        """The coarsest precision that any operator of the step worked in."""
        used = self.precisions | {str(each.dtype).split(".")[-1] for each in outputs}
        if "float32" in used and device == "cuda" and self._used_tf32():
            used.add("tf32")
        return next((name for name in COARSEST_FIRST if name in used), "float32")

    def _used_tf32(self) -> bool:
        if torch.cuda.get_device_capability() < (8, 0):
            return False
        if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
            return False
        in_cudnn = any(_TF32_KERNELS.search(name) for name in self.kernels)
        return (in_cudnn and flags.allows_tf32("conv")) or flags.allows_tf32("matmul")


def _library(operator: str) -> str | None:
    if _NOT_KERNELS.search(operator):
        return None
    return next((name for name, pattern in _LIBRARIES.items() if pattern.search(operator)), None)


class _RawProfile(torch.autograd.profiler.profile):
    def _parse_kineto_results(self, *_: Any, **__: Any) -> list[Any]:
        return []  # Older torch would build a Python object for each of a long RNN's events.


@contextlib.contextmanager
def observe() -> Iterator[Observed]:
    """Fill an `Observed` with what runs inside, even if that raises."""
    observed = Observed()
    profile: Any = _RawProfile(record_shapes=True)
    profile.__enter__()
    try:
        yield observed
    finally:
        # After a CUDA fault the profiler may fail too, and the step's own error matters more.
        with contextlib.suppress(RuntimeError):
            profile.__exit__(None, None, None)
            for event in profile.kineto_results.events():
                _note(observed, event)


def _note(observed: Observed, event: Any) -> None:
    namespace, _, name = event.name().partition("::")
    if namespace == "aten":
        observed.operators.add(name)
        if name not in _MOVES:
            observed.precisions.update(filter(None, map(_PRECISIONS.get, event.dtypes())))
