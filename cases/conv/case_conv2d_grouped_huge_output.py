from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/80020",
    family="conv",
    symptom="canUse32BitIndexMath",
    differs="The last eight samples are checked.",
    workaround="Split the batch.",
    devices="cuda",
    reference="same-device",
    memory=32,
    variants={"reported": {}, "batch_34952": {"batch": 34_952}},
)
def conv2d_grouped_huge_output(make: Make, *, batch: int = 50_000, width: int = 3840) -> Step:
    """A depthwise 1x1 convolution whose input has under 2**31 elements, and its output more."""
    conv = make.module(nn.Conv2d(8, 16, 1, groups=8))
    x = make.randn(batch, 8, 1, width, on_device=True)

    def step() -> dict[str, torch.Tensor]:
        return {"y": conv(x[-8:] if make.is_reference else x)[-8:]}

    return step
