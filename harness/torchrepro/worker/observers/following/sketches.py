"""Tensors of any size and sharding as a few thousand sums, and the gradients that runs share."""

from __future__ import annotations

import base64
import functools
import math
import random
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional as F

from torchrepro.worker.observers.following import store
from torchrepro.worker.tensors import plain

_SUMS, _MOST_IN_A_ROW, _FEWEST_IN_A_ROW = 2048, 1024, 8
"""From 1,024 sums a norm is known to 2%, and a scale to 3% of the noise."""
_BLOCK, _SHIFTS = 1 << 22, 1 << 16
_MOST_AT_ONCE = 1 << 24
_PERIOD = 65_521
"""A prime, so that no two rows of a weight get one gradient."""
_HUGE = 1e30
"""Beyond it lies only a mask's fill, for which libraries choose different values."""


@dataclass(frozen=True)
class Batch:
    """The examples of one call of a model, by the first two axes of its largest input."""

    size: int
    length: int = 0
    real: torch.Tensor | None = None
    """Which positions are no padding, if a mask says so."""

    def rows_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """With the examples on the first axis, if it has them."""
        shape = tensor.shape
        if shape[:1] == (self.size,):
            return tensor
        if shape[:2] == (self.length, self.size):
            return tensor.transpose(0, 1)
        if shape and shape[0] and not shape[0] % self.size:
            return tensor.reshape(self.size, shape[0] // self.size, *shape[1:])
        return None

    def kept(self, rows: torch.Tensor, *, padding: bool = False) -> torch.Tensor:
        """Its real positions, and then zeros. So neither side nor length of padding matters."""
        assert self.real is not None
        wanted = (self.real != padding).to(rows.device)
        wanted, order = wanted.byte().sort(dim=1, descending=True, stable=True)
        rows = rows[torch.arange(self.size, device=rows.device)[:, None], order]
        return rows.masked_fill_((wanted == 0).view(*wanted.shape, *[1] * (rows.dim() - 2)), 0)


def whole(tensor: Any) -> torch.Tensor | None:
    """As a plain tensor, if it can be read. Every rank must ask for a sharded one."""
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.detach().full_tensor()
    if hasattr(tensor, "trigger_wait"):
        tensor = tensor.trigger_wait()
    if plain.is_sparse(tensor):
        tensor = tensor.to_dense()
    if plain.why_not_plain(tensor) or torch.nn.parameter.is_lazy(tensor):
        return None
    if tensor.numel() and not tensor.untyped_storage().nbytes():  # FSDP has freed it.
        return None
    return plain.as_real(tensor.detach())


def folded(rows: torch.Tensor) -> tuple[str, bool]:
    """Each row's sums, and whether a value was NaN. Zeros at the end of a row change nothing."""
    rows = rows.reshape(len(rows), math.prod(rows.shape[1:]))
    width = min(max(_power_of_two(_SUMS // len(rows)), _FEWEST_IN_A_ROW), _MOST_IN_A_ROW)
    width = min(width, _power_of_two(rows.shape[1]))
    sums, has_nan = _sums(rows, width).cpu(), False
    if not sums.abs().max() < _HUGE:
        has_nan = bool(rows.isnan().any())
        sums = _sums(rows, width, is_careful=True).cpu()
    contents = store.Contents(sums)
    return base64.b64encode(contents.data).decode(), has_nan


def _sums(rows: torch.Tensor, width: int, *, is_careful: bool = False) -> torch.Tensor:
    sums = rows.new_zeros((len(rows), width), dtype=torch.float64)
    length = min(_BLOCK, max(_power_of_two(_MOST_AT_ONCE // len(rows)), width))
    for start in range(0, rows.shape[1], length):
        part = rows[:, start : start + length]
        # Neighbouring tokens are as unlike as any, but a count keeps its size.
        if not part.is_floating_point() and rows.shape[1] > 1:
            part = (part.long() * 40_503 % _PERIOD).float()
        if is_careful:
            part = part.float().where(part.float().abs() < _HUGE, 0)
        first = start % _BLOCK + start // _BLOCK * 7_919 % _SHIFTS
        part = part * _signs(rows.device)[first : first + part.shape[1]]
        part = F.pad(part, (0, extra)) if (extra := -part.shape[1] % width) else part
        sums += part.reshape(len(rows), -1, width).sum(1)
    return sums.float()


def give_gradient(parameter: torch.Tensor, step: int) -> None:
    """Overwrites its gradient with one that depends on nothing but its shape and the step."""
    gradient: Any = parameter.grad
    count, pattern = gradient.numel(), _gradients(gradient.device).roll(step * 7_919 + 1)
    values = pattern.to(gradient.dtype).repeat(-(-count // _PERIOD))[:count].view(gradient.shape)
    if hasattr(gradient, "full_tensor"):
        from torch.distributed.tensor import Replicate

        mesh = gradient.device_mesh
        values = type(gradient).from_local(values, mesh, [Replicate()] * mesh.ndim, run_check=False)
        parameter.grad = values.redistribute(mesh, parameter.placements)  # type: ignore[attr-defined]
    elif plain.is_strided(gradient):
        gradient.copy_(values)


@functools.cache
def _signs(device: torch.device) -> torch.Tensor:
    return (_random_bytes(_BLOCK + _SHIFTS).float() - 127.5).sign().to(device)


@functools.cache
def _gradients(device: torch.device) -> torch.Tensor:
    """From 1e-6 to 0.03, so that an optimizer's epsilon shows. Each is exact in 16 bits."""
    draws = _random_bytes(_PERIOD).tolist()
    sizes = [(-1) ** n * (4 + n // 2 % 4) * 2.0 ** -(7 + n // 16) for n in range(256)]
    return torch.tensor([sizes[n] for n in draws], dtype=torch.float32, device=device)


def _random_bytes(count: int) -> torch.Tensor:
    """Python's generator is the same in every release, and is not the program's."""
    return torch.frombuffer(bytearray(random.Random(0).randbytes(count)), dtype=torch.uint8)


def _power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()
