from __future__ import annotations

import torch
from torch import nn

from torchrepro import Control, Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/128936",
    family="conv",
    symptom="step time far above",
    differs="The last sample is checked.",
    workaround="Split the batch.",
    devices="cuda",
    reference="same-device",
    memory=22,
    reaches={"cuda-cudnn": "cudnn_convolution"},
    variants={"reported": Variant(control=Control("batch_63", 5)), "batch_63": {"batch": 63}},
)
def conv2d_past_2g_slow(make: Make, *, batch: int = 64, size: int = 513) -> Step:
    """A strided bfloat16 convolution on just over 2**31 elements."""
    conv = make.module(nn.Conv2d(128, 128, 3, stride=2), torch.bfloat16)
    x = make.randn(batch, 128, size, size, dtype=torch.bfloat16, on_device=True)

    def step() -> dict[str, torch.Tensor]:
        return {"y": conv(x[-1:] if make.is_reference else x)[-1]}

    return step
