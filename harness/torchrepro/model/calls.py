"""What a capture saw: operator calls without their values, and the one that failed."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

_BYTES = {"float64": 8, "int64": 8, "float32": 4, "int32": 4, "float16": 2, "bfloat16": 2}


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    dtype: str = "float32"
    device: str = "cpu"
    requires_grad: bool = False

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def offset_bytes(self) -> int:
        return self.offset * _BYTES.get(self.dtype, 1)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype or "complex" in self.dtype

    def is_dense(self, order: tuple[int, ...]) -> bool:
        """Whether it is packed with its axes in `order`, outermost first, as torch judges it."""
        expected = 1
        for axis in reversed(order):
            if self.shape[axis] != 1 and self.strides[axis] != expected:
                return not self.count
            expected *= self.shape[axis]
        return True

    @property
    def is_contiguous(self) -> bool:
        return self.is_dense(tuple(range(len(self.shape))))

    @property
    def is_channels_last(self) -> bool:
        rank = len(self.shape)
        return rank in (4, 5) and self.is_dense((0, *range(2, rank), 1))


@dataclass(frozen=True)
class Flags:
    grad: bool = True
    autocast: str | None = None
    deterministic_algorithms: bool = False
    onednn: bool = True
    cudnn: bool = True
    benchmark: bool = False
    deterministic: bool = False
    tf32: bool = True
    matmul_tf32: bool = False
    attention_off: tuple[str, ...] = ()


@dataclass(frozen=True)
class Site:
    line: str
    via: str | None = None
    layer: str | None = None

    def rows(self) -> list[list[str]]:
        named = {"at": self.line, "from": self.via, "layer": self.layer}
        return [[name, value] for name, value in named.items() if value]


@dataclass(frozen=True)
class Call:
    operator: str
    device: str
    tensors: Mapping[str, Layout]
    arguments: Mapping[str, Any]
    flags: Flags
    site: Site
    outputs: tuple[Layout, ...] = ()
    gradients: Mapping[str, Layout] = field(default_factory=dict)
    """What backward was given for each output, by its position."""
    order: int = 0
    """The highest derivative taken."""

    @property
    def mode(self) -> str:
        """The mode whose backend flags the call was made under."""
        if self.device == "cpu":
            return "cpu-onednn" if self.flags.onednn else "cpu-native"
        if not self.flags.cudnn:
            return "cuda-native"
        return "cuda-cudnn-benchmark" if self.flags.benchmark else "cuda-cudnn-default"


@dataclass(frozen=True)
class Failure:
    kind: str
    """One of raised, caught, died, unfinished and nan."""
    call: Call
    order: int
    message: str
    tensors: str | None = None
    """The file that holds its inputs, if they were asked for."""
    gpu_memory: tuple[int, ...] = ()
    """Free and total bytes at the failure, or as last read before it."""


@dataclass(frozen=True)
class Recording:
    torch: str | None = None
    """None if the program never imported it."""
    calls: tuple[Call, ...] = ()
    """The failure's call is the first."""
    failure: Failure | None = None
    error: str | None = None
    """What ended the program, if no recorded call did."""
    last: Call | None = None
    """The call that returned last."""
    stopped: str | None = None
    unseen: tuple[str, ...] = ()
    left_out: int = 0
    is_cut_short: bool = False


def is_nearly_full(gpu_memory: Sequence[int]) -> bool:
    return bool(gpu_memory) and gpu_memory[0] < max(gpu_memory[1] // 20, 1 << 29)
