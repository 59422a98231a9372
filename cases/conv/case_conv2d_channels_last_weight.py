from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/82060",
    family="conv",
    symptom="y off by",
    differs="The functional form is called.",
    workaround="Give the input and the weight one memory format.",
    variants={"reported": {}, "two_channels": {"channels": 2}},
)
def conv2d_channels_last_weight(make: Make, *, channels: int = 1, size: int = 100) -> Step:
    """conv2d of one contiguous single-channel image with a channels_last weight."""
    x, weight = make.randn(1, channels, size, size), make.randn(64, channels, 3, 3)
    if not make.is_reference:
        weight = weight.to(memory_format=torch.channels_last)

    def step() -> dict[str, torch.Tensor]:
        return {"y": F.conv2d(x, weight, padding=1)}

    return step
