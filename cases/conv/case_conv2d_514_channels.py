from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/117736",
    family="conv",
    symptom="illegal memory access",
    differs="The last 16 rows are checked.",
    workaround="Tile the image.",
    devices="cuda",
    reference="same-device",
    memory=46,
    faults_gpu=True,
    variants={"reported": {}, "channels_512": {"channels": 512}},
)
def conv2d_514_channels(make: Make, *, channels: int = 514, size: int = 2048) -> Step:
    """A float16 3x3 convolution from 514 channels to one, on more than 2**31 elements."""
    conv = make.module(nn.Conv2d(channels, 1, 3, padding=1), torch.float16)
    x = make.randn(1, channels, size, size, dtype=torch.float16, on_device=True)

    def step() -> dict[str, torch.Tensor]:
        return {"y": conv(x[:, :, -17:] if make.is_reference else x)[:, :, -16:]}

    return step
