"""`make`: how a case gets inputs that are equal in every mode and in the reference."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Callable, NoReturn, TypeVar

import torch
from torch import nn

M = TypeVar("M", bound=nn.Module)
F = TypeVar("F", bound=Callable[..., Any])

# A prime, so that a tiled cotangent does not repeat along any axis.
_COTANGENT_BLOCK = 4_194_301


class Skipped(BaseException):
    """Not an Exception, so that a case's own `except Exception` lets it through."""


class Make:
    """Seeded tensors and modules on the cell's device, or their float64 twins."""

    def __init__(
        self,
        mode: str = "cpu-onednn",
        device: str = "cpu",
        *,
        seed: int = 0,
        is_reference: bool = False,
        cell_device: str | None = None,
        data: str | None = None,
    ) -> None:
        self.device = torch.device(device)
        self.data = Path(data) if data else None
        self.rank = 0
        """Which of a case's `ranks` this is. Every rank draws the same values."""
        self.notes: list[str] = []
        self.depends_on_mode = False
        self.has_formulas = False
        """Whether the case has asked if it is the reference."""
        self.has_drawn_on_the_gpu = False
        """Whether the set-up drew from the GPU's own generator, which a CPU cannot repeat."""
        self.dtypes: set[torch.dtype] = set()
        """Those that the case has asked for."""
        self.compiler: Callable[..., Any] | None = None
        """What `compile` calls. Only the cell of a compile mode has one."""
        self._is_reference = self._widens = is_reference
        self._mode = mode
        self._seed = seed
        self._draws = 0
        self._cell_device = cell_device or device
        self._cotangents: dict[tuple[Any, ...], torch.Tensor] = {}

    @property
    def is_reference(self) -> bool:
        self.has_formulas = True
        return self._is_reference

    @property
    def mode(self) -> str:
        """The cell's mode. A reference that reads it is not shared with other modes."""
        self.depends_on_mode = True
        return self._mode

    def dtype(self, dtype: torch.dtype = torch.float32) -> torch.dtype:
        """`dtype` itself, or its widest form in a reference that runs on float64 copies."""
        self.dtypes.add(dtype)
        if self._widens and dtype.is_floating_point:
            return torch.float64
        return torch.complex128 if self._widens and dtype.is_complex else dtype

    def randn(
        self,
        *shape: Any,
        dtype: torch.dtype = torch.float32,
        requires_grad: bool = False,
        on_device: bool = False,
    ) -> torch.Tensor:
        """Standard normal values. `on_device` draws a huge input where it will live."""
        return self._draw(torch.randn, shape, dtype, on_device).requires_grad_(requires_grad)

    def rand(
        self,
        *shape: Any,
        dtype: torch.dtype = torch.float32,
        requires_grad: bool = False,
        on_device: bool = False,
    ) -> torch.Tensor:
        """Values uniform in [0, 1)."""
        return self._draw(torch.rand, shape, dtype, on_device).requires_grad_(requires_grad)

    def randint(self, *bounds_and_shape: Any, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        """Whole numbers, with the arguments of `torch.randint`: `[low,] high, shape`."""
        drawn = torch.randint(*bounds_and_shape, generator=self._generator("cpu"), device="cpu")
        return self.tensor(drawn, dtype=dtype)

    def tensor(
        self, values: Any, dtype: torch.dtype | None = None, requires_grad: bool | None = None
    ) -> torch.Tensor:
        """A copy of `values`, rounded to `dtype` if one is given."""
        given = torch.as_tensor(values, dtype=dtype)
        placed = given.detach().to(self.device, self.dtype(given.dtype), copy=True)
        return placed.requires_grad_(
            given.requires_grad if requires_grad is None else requires_grad
        )

    def module(self, module: M, dtype: torch.dtype = torch.float32) -> M:
        """`module` with its weights rounded to `dtype`."""
        return module.to(dtype).to(self.device, self.dtype(dtype))

    def autocast(self, dtype: torch.dtype | None = torch.bfloat16) -> torch.autocast:
        """Autocast on this device. It is off for `None`, and on float64 copies."""
        enabled = dtype is not None and not self._widens
        return torch.autocast(self.device.type, dtype=dtype or torch.bfloat16, enabled=enabled)

    def compile(self, function: F, **options: Any) -> F:
        """`torch.compile` of a function or a module in a compile mode, and else the same one."""
        return self.compiler(function, **options) if self.compiler else function

    def grads(
        self,
        y: torch.Tensor,
        inputs: Mapping[str, torch.Tensor] | Sequence[torch.Tensor] | nn.Module,
        cotangent: torch.Tensor | None = None,
        create_graph: bool = False,
    ) -> dict[str, torch.Tensor]:
        """Gradients of `y` under a fixed random cotangent, each named `grad_NAME`."""
        named: dict[str, torch.Tensor]
        if isinstance(inputs, nn.Module):
            named = {name: p for name, p in inputs.named_parameters() if p.requires_grad}
        elif isinstance(inputs, Mapping):
            named = dict(inputs)
        else:
            listed = [inputs] if isinstance(inputs, torch.Tensor) else inputs
            named = {str(index): each for index, each in enumerate(listed)}
        found = torch.autograd.grad(
            y,
            list(named.values()),
            self.cotangent(y) if cotangent is None else cotangent,
            retain_graph=True,
            create_graph=create_graph,
            allow_unused=True,
        )
        return {
            f"grad_{name}": torch.zeros_like(x) if grad is None else grad
            for (name, x), grad in zip(named.items(), found)
        }

    def cotangent(self, y: torch.Tensor) -> torch.Tensor:
        """Fixed random values shaped like `y`: never zero, and exact in every float type."""
        key = (tuple(y.shape), y.dtype, y.device)
        if key not in self._cotangents:
            count = y.numel()
            generator = torch.Generator().manual_seed(self._seed * 1_000_003 + 999_983)
            size = min(count, _COTANGENT_BLOCK)
            block = torch.randn(size, generator=generator, dtype=torch.float32, device="cpu")
            block = block.clamp_(-3.9, 3.9).mul_(32).floor_().add_(0.5).div_(32)
            block = block.to(y.device, y.dtype, non_blocking=y.is_cuda)
            if count > _COTANGENT_BLOCK:
                block = block.repeat(math.ceil(count / _COTANGENT_BLOCK))[:count]
            self._cotangents[key] = block.view(y.shape)
        return self._cotangents[key]

    def cap_memory(self, spare_bytes: int) -> None:
        """Let this process take only `spare_bytes` more GPU memory. The card is not filled."""
        if self.device.type == "cuda" and not self._is_reference:
            torch.cuda.empty_cache()
            total = torch.cuda.get_device_properties(0).total_memory
            share = (torch.cuda.memory_reserved() + spare_bytes) / total
            torch.cuda.set_per_process_memory_fraction(min(share, 1.0))

    def note(self, text: str) -> None:
        """Say something about this cell in the summary and the results."""
        if text not in self.notes:
            self.notes.append(str(text))

    def skip(self, reason: str) -> NoReturn:
        raise Skipped(reason)

    def _generator(self, device: str) -> torch.Generator:
        self._draws += 1
        return torch.Generator(device).manual_seed(self._seed * 1_000_003 + self._draws)

    def _draw(
        self, draw: Callable[..., torch.Tensor], shape: Any, dtype: torch.dtype, on_device: bool
    ) -> torch.Tensor:
        if len(shape) == 1 and not isinstance(shape[0], int):
            shape = shape[0]
        where = self._cell_device if on_device else "cpu"
        self.depends_on_mode |= on_device
        # Old torch cannot draw 16-bit values on a CPU; on a GPU a wider draw would double the peak.
        narrow = where == "cpu" and dtype in (torch.float16, torch.bfloat16)
        drawn = draw(
            tuple(shape),
            generator=self._generator(where),
            device=where,
            dtype=torch.float32 if narrow else dtype,
        )
        return drawn.to(dtype).to(self.device, self.dtype(dtype))
