"""One variant of a case, ready to be set up as the cell or as its reference."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from torchrepro.protocol import Mode
from torchrepro.worker.cases.exceptions import CaseError
from torchrepro.worker.cases.make import Make
from torchrepro.worker.cases.spec import CaseFunction, Options, Step

_MOST_JUDGED_ON_HOST = 1 << 22


@dataclass(frozen=True)
class Subject:
    function: CaseFunction
    arguments: Mapping[str, Any]
    options: Options
    mode: Mode
    seed: int
    data: str | None

    @property
    def device(self) -> str:
        return self.mode.device

    @property
    def reference_device(self) -> str:
        return self.device if self.options.reference == "same-device" else "cpu"

    def make(self, *, is_reference: bool = False) -> Make:
        return Make(
            self.mode.name,
            self.reference_device if is_reference else self.device,
            seed=self.seed,
            is_reference=is_reference,
            cell_device=self.device,
            data=self.data,
        )

    def set_up(self, make: Make) -> Step:
        own = self.options.reference
        function = own if make.is_reference and callable(own) else self.function
        seed_everything(self.seed)
        step = function(make, **self.arguments)
        if not callable(step):
            raise CaseError(
                f"{function.__name__} must return its step, a function with no arguments, "
                f"but returned {type(step).__name__}"
            )
        seed_everything(self.seed)
        return step


def host_turn(device: str) -> str | None:
    """A GPU cell takes no turn for its work on the host: the card would stand idle."""
    return "cpu" if device == "cpu" else None


def seed_everything(seed: int) -> None:
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    with contextlib.suppress(KeyError):
        sys.modules["numpy.random"].seed(seed)


def snapshot(returned: object, *, may_be_empty: bool = False) -> dict[str, torch.Tensor]:
    """Dense, real copies of a step's outputs, which its later calls cannot change.

    Small ones go to the host, which judges them sooner than a GPU loads its float64 kernels.
    """
    if may_be_empty and (returned is None or (isinstance(returned, Mapping) and not returned)):
        return {}
    if not isinstance(returned, Mapping) or not returned:
        found = "no tensors" if isinstance(returned, Mapping) else type(returned).__name__
        raise CaseError(
            f"the step must return named tensors, such as {{'y': y}}, but returned {found}"
        )
    outputs = {}
    for name, value in returned.items():
        if not isinstance(value, torch.Tensor):
            raise CaseError(f"the step's output {name!r} is {type(value).__name__}, not a tensor")
        value = value.detach()
        if value.layout != torch.strided:
            value = value.to_dense()
        value = value.clone()
        if value.is_cuda and value.numel() <= _MOST_JUDGED_ON_HOST:
            value = value.cpu()
        outputs[str(name)] = torch.view_as_real(value) if value.is_complex() else value
    return outputs
