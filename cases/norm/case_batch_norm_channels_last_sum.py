from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/121651",
    family="norm",
    symptom="y off by",
    differs="One norm on an input with mean 10 stands for the report's network.",
    workaround="Make the input contiguous.",
    heavy="cpu",
    memory=2,
    variants={"reported": {}, "contiguous": {"channels_last": False}},
)
def batch_norm_channels_last_sum(
    make: Make, *, batch: int = 16, size: int = 512, channels_last: bool = True
) -> Step:
    """batch_norm in training mode over 4 million channels_last values for each channel."""
    x = make.tensor(10 + torch.randn(batch, 4, size, size))
    if channels_last and not make.is_reference:
        x = x.contiguous(memory_format=torch.channels_last)

    def step() -> dict[str, torch.Tensor]:
        return {"y": F.batch_norm(x, None, None, training=True)[:1]}

    return step
