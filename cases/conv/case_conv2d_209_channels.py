from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/103665",
    family="conv",
    symptom="unable to find an engine",
    differs="The values are random.",
    workaround="Pad the channels to a multiple of 8.",
    reaches={"cuda-cudnn": "cudnn_convolution"},
    variants={"reported": {}, "channels_208": {"channels": 208}},
)
def conv2d_209_channels(make: Make, *, channels: int = 209) -> Step:
    """A strided 3x3 convolution over 209 channels of a 2x2 image."""
    conv = make.module(nn.Conv2d(channels, channels, 3, stride=2, padding=1))
    x = make.randn(1, channels, 2, 2)

    def step() -> dict[str, torch.Tensor]:
        return {"y": conv(x)}

    return step
