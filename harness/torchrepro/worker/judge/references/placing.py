"""Where a call's reference is computed, and how much memory it may take."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch

from torchrepro.worker.backend import flags, memory
from torchrepro.worker.judge.compare import precision
from torchrepro.worker.judge.noise.kernel_noise import KernelPrecision

HOST = torch.device("cpu")
BYTES_PER_ELEMENT = 40
"""A float64 copy, a kernel's workspace and the verdict's own tensors."""
ALWAYS_FREE_BYTES = 1 << 26
MOST_WORK_ON_HOST = {False: 100_000, True: 30_000_000}
"""Of a GPU's call, by whether time matters little. The CPU's kernels share no fault with CUDA's."""


class TooLarge(Exception):
    def __str__(self) -> str:
        return "too large to check in the memory that is free"


def is_lack_of_memory(error: Exception) -> bool:
    return isinstance(error, TooLarge) or "out of memory" in str(error)


def spare_bytes(device: torch.device) -> int:
    return max(memory.free_bytes(device) // 2, ALWAYS_FREE_BYTES)


def fits(elements: int, device: torch.device) -> bool:
    needed = elements * BYTES_PER_ELEMENT
    return needed <= ALWAYS_FREE_BYTES or needed <= spare_bytes(device)


def device_among(tensors: Iterable[torch.Tensor]) -> torch.device:
    return next((each.device for each in tensors if each.device.type != "cpu"), HOST)


def dense(
    tensor: torch.Tensor, device: torch.device, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """A copy with nothing odd in its layout. A float64 kernel shares its layouts' faults."""
    copy = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=device)
    return copy.copy_(tensor.detach())


def wide(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return dense(tensor, device, precision.widest(tensor.dtype))


def once_each(
    change: Callable[[torch.Tensor], torch.Tensor],
) -> Callable[[torch.Tensor], torch.Tensor]:
    """A tensor that is given twice stays one tensor."""
    changed: dict[int, torch.Tensor] = {}

    def changed_once(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in changed:
            changed[id(tensor)] = change(tensor)
        return changed[id(tensor)]

    return changed_once


def kernel_precision(device: torch.device, *, is_recurrent: bool = False) -> KernelPrecision:
    """What kernels may do under the flags in force."""
    if device.type != "cuda":
        onednn = getattr(torch.backends.mkldnn, "conv", None)
        return KernelPrecision(
            convolutions="bfloat16" if onednn and onednn.fp32_precision == "bf16" else "float32",
            transforms_convolutions=not flags.in_force("cpu")["onednn"],
        )
    has_cudnn = flags.in_force("cuda")["cudnn"]
    is_recurrent = is_recurrent and has_cudnn
    return KernelPrecision(
        convolutions="tf32" if has_cudnn and flags.uses_tf32("conv") else "float32",
        matrices="tf32" if is_recurrent and flags.uses_tf32("rnn") else "float32",
        device="cuda",
        transforms_convolutions=has_cudnn,
        approximates_gates=is_recurrent,
    )
