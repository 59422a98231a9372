"""`make` in the reference: the cell's own inputs, in their real dtypes, marked as inputs."""

from __future__ import annotations

from typing import Any

import torch

from torchrepro.worker.cases.loaded_case import LoadedCase
from torchrepro.worker.cases.make import M, Make
from torchrepro.worker.judge.compare import precision
from torchrepro.worker.judge.noise.shadows import Lineage
from torchrepro.worker.judge.references.evaluation import Evaluation
from torchrepro.worker.tensors.plain import is_strided


class ReferenceMake(Make):
    def __init__(self, subject: LoadedCase, device: str, evaluation: Evaluation) -> None:
        super().__init__(
            subject.mode.name,
            device,
            seed=subject.seed,
            is_reference=True,
            cell_device=subject.device,
            data=subject.data,
        )
        self._widens = False
        self._evaluation = evaluation

    def take_the_cells_way(self) -> None:
        """From now on the case runs the cell's own operators, and not its formulas."""
        self._is_reference = False

    def randint(self, *bounds_and_shape: Any, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        with self._evaluation.paused():
            return super().randint(*bounds_and_shape, dtype=dtype)

    def tensor(
        self, values: Any, dtype: torch.dtype | None = None, requires_grad: bool | None = None
    ) -> torch.Tensor:
        if isinstance(values, torch.Tensor):
            self._take_as_built(values)
        return self._mark(super().tensor(values, dtype, requires_grad))

    def module(self, module: M, dtype: torch.dtype = torch.float32) -> M:
        for each in (*module.parameters(), *module.buffers()):
            self._take_as_built(each)
        placed = super().module(module, dtype)
        for each in (*placed.parameters(), *placed.buffers()):
            self._mark(each)
        return placed

    def cotangent(self, y: torch.Tensor) -> torch.Tensor:
        with self._evaluation.paused():
            return super().cotangent(y)

    def _draw(self, *how: Any) -> torch.Tensor:
        with self._evaluation.paused():
            return self._mark(super()._draw(*how))

    def _take_as_built(self, tensor: torch.Tensor) -> None:
        """What the set-up built from no other input is an input, exactly as the cell rounded it."""
        shadows = self._evaluation.shadows
        if _is_plain(tensor) and not shadows.in_step and not shadows.lineage(tensor).inputs:
            shadows.forget(tensor)

    def _mark(self, tensor: torch.Tensor) -> torch.Tensor:
        if _is_plain(tensor) and precision.is_float(tensor.dtype):
            lineage = Lineage(inputs=frozenset([precision.of_dtype(tensor.dtype)]))
            self._evaluation.shadows.extend(tensor, lineage)
        return tensor


def _is_plain(tensor: torch.Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(tensor) and is_strided(tensor)
