"""What a step returns, as plain tensors that can be compared."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from torchrepro.worker.cases.exceptions import CaseError
from torchrepro.worker.tensors.plain import as_real

_MOST_JUDGED_ON_HOST = 1 << 22


@dataclass(frozen=True)
class Output:
    values: torch.Tensor
    """Real: a complex output has a last axis of two."""
    dtype: torch.dtype


def named(returned: object) -> dict[str, torch.Tensor]:
    """A step's outputs as dense tensors. A nested one is padded with zeros."""
    if not isinstance(returned, Mapping) or not returned:
        found = "no tensors" if isinstance(returned, Mapping) else type(returned).__name__
        raise CaseError(
            f"the step must return named tensors, such as {{'y': y}}, but returned {found}"
        )
    for name, value in returned.items():
        if not isinstance(value, torch.Tensor):
            raise CaseError(f"the step's output {name!r} is {type(value).__name__}, not a tensor")
    return {str(name): dense(value.detach()) for name, value in returned.items()}


def snapshot(returned: object) -> dict[str, Output]:
    """Copies of a step's outputs, which its later calls cannot change."""
    return {name: Output(real(each), each.dtype) for name, each in named(returned).items()}


def real(tensor: torch.Tensor, *, copy: bool = True) -> torch.Tensor:
    """A small one goes to the host, which judges it sooner than a GPU loads its float64 kernels."""
    if tensor.is_cuda and tensor.numel() <= _MOST_JUDGED_ON_HOST:
        tensor = tensor.cpu()
    elif copy:
        tensor = tensor.clone()
    return as_real(tensor)


def dense(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_nested:
        return tensor if tensor.layout is torch.strided else tensor.to_dense()
    parts = tensor.unbind()
    sizes = [max(each) for each in zip(*(part.shape for part in parts))]
    padded = torch.zeros(len(parts), *sizes, dtype=tensor.dtype, device=tensor.device)
    for row, part in zip(padded, parts):
        row[tuple(map(slice, part.shape))] = part
    return padded
