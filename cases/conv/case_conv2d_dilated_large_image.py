from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/4107",
    family="conv",
    symptom="CUDNN_STATUS_NOT_SUPPORTED",
    differs="The values are random.",
    workaround="Tile the image, or turn cuDNN off for the call.",
    devices="cuda",
    reference="same-device",
    memory=3,
    reaches={"cuda-cudnn": "cudnn_convolution"},
    variants={"reported": {}, "small": Variant({"size": 256}, memory=1)},
)
def conv2d_dilated_large_image(make: Make, *, size: int = 3591) -> Step:
    """Two single-channel 3x3 convolutions, the second dilated, on an image of 3591x3591."""
    layers = make.module(nn.Sequential(nn.Conv2d(1, 1, 3), nn.Conv2d(1, 1, 3, dilation=2)))
    x = make.randn(1, 1, size, size)

    def step() -> dict[str, torch.Tensor]:
        return {"y": layers(x)}

    return step
