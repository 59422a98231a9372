from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/48945",
    family="conv",
    symptom="illegal memory access",
    differs="It runs in every mode; the report has benchmark mode on.",
    workaround="Turn benchmark mode off.",
    devices="cuda",
    reference="same-device",
    memory=6,
    faults_gpu=True,
    reaches={"cuda-cudnn": "cudnn_convolution"},
    variants={
        "reported": {},
        "small": Variant({"depth": 9, "height": 22, "width": 38}, memory=1, faults_gpu=False),
    },
)
def conv3d_single_channel_volume(
    make: Make, *, depth: int = 33, height: int = 352, width: int = 608
) -> Step:
    """Forward and backward of a single-channel Conv3d over two volumes of 33x352x608."""
    conv = make.module(nn.Conv3d(1, 1, 3, padding=1))
    x = make.randn(2, 1, depth, height, width, requires_grad=True)

    def step() -> dict[str, torch.Tensor]:
        y = conv(x)
        return {"y": y, **make.grads(y, {"x": x, "weight": conv.weight})}

    return step
