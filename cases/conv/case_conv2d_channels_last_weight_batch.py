from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/pull/83653",
    family="conv",
    symptom="y off by",
    differs="The shapes are those of the report that this change answers, at batch 2.",
    workaround="Give the input and the weight one memory format.",
    reaches={"cpu-onednn": "onednn"},
    variants={"reported": {}, "contiguous": {"contiguous": True}},
)
def conv2d_channels_last_weight_batch(
    make: Make, *, batch: int = 2, size: int = 100, contiguous: bool = False
) -> Step:
    """A single-channel Conv2d converted to channels_last, on a batch that goes to oneDNN."""
    conv = make.module(nn.Conv2d(1, 64, 3, padding=1, bias=False))
    if not (contiguous or make.is_reference):
        conv.weight.data = conv.weight.data.to(memory_format=torch.channels_last)
    x = make.randn(batch, 1, size, size)

    def step() -> dict[str, torch.Tensor]:
        return {"y": conv(x)}

    return step
