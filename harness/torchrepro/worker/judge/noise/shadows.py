"""The float64 values behind a program's tensors.

The reference runs a case with its real dtypes, so that promotion, autocast, defaults and random
draws are the cell's own. Each storage that an operator wrote has a shadow with its unrounded
values. A shadow has one lane for the right values, and may have more that carry simulated rounding.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from torchrepro.worker.judge.compare import precision
from torchrepro.worker.tensors import storages

_SWEEP_BYTES = 1 << 25


class CannotShadow(Exception):
    """The program does something that shadows cannot follow."""


@dataclass(frozen=True)
class Lineage:
    """What lies on the path to a tensor."""

    formats: frozenset[str] = frozenset()
    """In which operators rounded. `CONVOLUTION` and `MATRIX` stand for float32 or TF32."""
    inputs: frozenset[str] = frozenset()
    """The formats of the tensors from `make`."""
    doubts: frozenset[str] = frozenset()
    """Why the values cannot vouch for a cell, each as a phrase."""
    is_random: bool = False
    ties: float = 0.0
    """The share of elements at which a choice was too close to call, and was not replayed."""
    cancelled: float = 0.0
    """The size that a sum would have had, if its terms had not cancelled."""

    def __or__(self, other: Lineage) -> Lineage:
        if other is UNTOUCHED or other is self:
            return self
        return Lineage(
            self.formats | other.formats,
            self.inputs | other.inputs,
            self.doubts | other.doubts,
            self.is_random or other.is_random,
            max(self.ties, other.ties),
            max(self.cancelled, other.cancelled),
        )


UNTOUCHED = Lineage()
CONVOLUTION, MATRIX = "convolution", "matrix"


@dataclass
class _Shadow:
    owner: Any
    """A weak reference to the storage, which also keeps its address from being reused."""
    dtype: torch.dtype
    lineage: Lineage = UNTOUCHED
    lanes: list[torch.Tensor] = field(default_factory=list)
    """Flat. With none, the storage's own values are exact."""
    is_from_set_up: bool = True
    before_step: torch.Tensor | None = None
    """Its values before the step first wrote to it."""

    @property
    def bytes(self) -> int:
        return sum(each.numel() * each.element_size() for each in self.lanes)


class Shadows:
    def __init__(self, device: str) -> None:
        self.device = torch.device(device)
        self.in_step = False
        self.peak_bytes = 0
        self._all: dict[int, _Shadow] = {}
        self._unswept = 0

    def lineage(self, tensor: torch.Tensor) -> Lineage:
        shadow = self._find(tensor)
        if shadow is None:
            return UNTOUCHED
        if shadow.lanes and shadow.lineage.formats and shadow.dtype != _unit(tensor.dtype):
            return shadow.lineage | Lineage(ties=1.0)  # Rounded bits are read as another type.
        return shadow.lineage

    def lane_count(self, tensor: torch.Tensor) -> int:
        shadow = self._find(tensor)
        return len(shadow.lanes) if shadow and shadow.dtype == _unit(tensor.dtype) else 0

    def read(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Its wide values in each lane that it has."""
        wide = precision.widest(tensor.dtype)
        if tensor._is_zerotensor():
            return [torch.zeros(tensor.shape, dtype=wide, device=self.device)]
        shadow = self._find(tensor)
        if shadow is None or not shadow.lanes or shadow.dtype != _unit(tensor.dtype):
            return [tensor.detach().to(self.device).to(wide)]
        self._grow(shadow, tensor)
        return [_view(lane, tensor) for lane in shadow.lanes]

    def before_step(self, tensor: torch.Tensor) -> torch.Tensor | None:
        shadow = self._find(tensor)
        if shadow is None or shadow.before_step is None or shadow.dtype != _unit(tensor.dtype):
            return None
        fits = len(shadow.before_step) == len(shadow.lanes[0])
        return _view(shadow.before_step, tensor) if fits else None

    def open_for_writing(self, tensor: torch.Tensor, lanes: int) -> None:
        """Give its whole storage at least that many lanes of its own."""
        shadow = self._find(tensor) or self._add(tensor, is_from_set_up=True)
        if not shadow.lanes:
            shadow.dtype, shadow.lanes = _unit(tensor.dtype), [self._whole(tensor)]
        elif shadow.dtype != _unit(tensor.dtype):
            raise CannotShadow("it writes to a tensor's bits through another dtype")
        self._grow(shadow, tensor)
        if self.in_step and shadow.is_from_set_up and shadow.before_step is None:
            shadow.before_step = shadow.lanes[0].clone()
        shadow.lanes += [shadow.lanes[0].clone() for _ in range(lanes - len(shadow.lanes))]

    def extend(self, tensor: torch.Tensor, lineage: Lineage) -> None:
        shadow = self._find(tensor) or self._add(tensor, is_from_set_up=not self.in_step)
        shadow.lineage |= lineage

    def attach(self, tensor: torch.Tensor, lanes: list[torch.Tensor], lineage: Lineage) -> None:
        """For a new, dense tensor. Each of `lanes` has its shape and strides."""
        shadow = self._add(tensor, is_from_set_up=not self.in_step)
        shadow.lineage = lineage
        flat = (each.as_strided((each.numel(),), (1,)) for each in lanes)
        shadow.lanes = [torch.view_as_real(e).view(-1) if e.is_complex() else e for e in flat]
        self._unswept += shadow.bytes + 4096
        if self._unswept > _SWEEP_BYTES:
            self.sweep()

    def take_own_values(self, tensor: torch.Tensor) -> None:
        """After its real memory was written to, as by a random draw."""
        if self.lane_count(tensor):
            for lane in self.read(tensor):
                lane.copy_(tensor)

    def forget(self, tensor: torch.Tensor) -> None:
        self._all.pop(storages.of(tensor)._cdata, None)

    def sweep(self) -> None:
        """Free the shadows of storages that are gone."""
        self._all = {key: each for key, each in self._all.items() if not each.owner.expired()}
        self.peak_bytes = max(self.peak_bytes, sum(each.bytes for each in self._all.values()))
        self._unswept = 0

    def _find(self, tensor: torch.Tensor) -> _Shadow | None:
        return self._all.get(storages.of(tensor)._cdata)

    def _add(self, tensor: torch.Tensor, *, is_from_set_up: bool) -> _Shadow:
        storage = storages.of(tensor)
        shadow = _Shadow(StorageWeakRef(storage), _unit(tensor.dtype))
        shadow.is_from_set_up = is_from_set_up
        self._all[storage._cdata] = shadow
        return shadow

    def _whole(self, tensor: torch.Tensor) -> torch.Tensor:
        unit = _unit(tensor.dtype)
        flat = torch.empty(0, dtype=unit, device=tensor.device).set_(storages.of(tensor))
        return flat.to(self.device).to(precision.widest(unit), copy=True)

    def _grow(self, shadow: _Shadow, tensor: torch.Tensor) -> None:
        """`resize_` can lengthen a storage in place."""
        held = len(shadow.lanes[0])
        if (
            storages.of(tensor).nbytes() * (2 if tensor.is_complex() else 1)
            > held * tensor.element_size()
        ):
            rest = self._whole(tensor)[held:]
            shadow.lanes = [torch.cat([lane, rest]) for lane in shadow.lanes]


def _unit(dtype: torch.dtype) -> torch.dtype:
    """A complex storage is shadowed as pairs of reals, so that it can be viewed as either."""
    return getattr(torch, precision.of_dtype(dtype)) if dtype.is_complex else dtype


def _view(flat: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    if like.is_complex():
        flat = torch.view_as_complex(flat[: len(flat) // 2 * 2].view(-1, 2))
    view = flat.as_strided(like.shape, like.stride(), flat.storage_offset() + like.storage_offset())
    view = view.conj() if like.is_conj() else view
    return torch._neg_view(view) if like.is_neg() else view
