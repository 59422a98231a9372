from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/121222",
    family="conv",
    symptom="SIGSEGV",
    differs="The functional form is called.",
    workaround="Use another release.",
    variants={"reported": {}, "narrow": {"channels": 8}},
)
def conv1d_short_wide(make: Make, *, channels: int = 256, length: int = 16) -> Step:
    """conv1d with kernel 5 over 256 channels and only 16 positions."""
    x, weight = make.randn(1, channels, length), make.randn(channels, channels, 5)

    def step() -> dict[str, torch.Tensor]:
        return {"y": F.conv1d(x, weight, padding=2)}

    return step
