from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/59515",
    family="conv",
    symptom=("y has NaN", "y off by"),
    differs="The values are random.",
    workaround="Convolve in float32, or split the batch.",
    devices="cuda",
    reaches={"cuda-cudnn": "cudnn_convolution"},
    variants={"reported": {}, "batch_1250": {"batch": 1250}},
)
def conv1d_half_batch(make: Make, *, batch: int = 1251) -> Step:
    """A small float16 Conv1d on a batch of 1,251."""
    conv = make.module(nn.Conv1d(8, 8, 3), torch.float16)
    x = make.randn(batch, 8, 8, dtype=torch.float16)

    def step() -> dict[str, torch.Tensor]:
        return {"y": conv(x)}

    return step
