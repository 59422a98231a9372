"""One variant of a case, ready to be set up as the cell or as its reference."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from torchrepro.shared.messages.stacks import Mode
from torchrepro.worker.cases.exceptions import CaseError
from torchrepro.worker.cases.make import Make
from torchrepro.worker.cases.spec import CaseFunction, Options, Step


@dataclass(frozen=True)
class LoadedCase:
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

    def set_up(self, make: Make, *, is_reference: bool = False) -> Step:
        own = self.options.reference
        function = own if is_reference and callable(own) else self.function
        seed_everything(self.seed)
        on_gpu = make.device.type == "cuda"
        state = torch.cuda.get_rng_state().tolist() if on_gpu else None
        step = function(make, **self.arguments)
        make.has_drawn_on_the_gpu = on_gpu and state != torch.cuda.get_rng_state().tolist()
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
