from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/163539",
    family="conv",
    symptom="y off by",
    differs="Four planes of the output are checked, spread over its depth.",
    workaround="Turn benchmark mode on, or split the depth.",
    devices="cuda",
    reference="same-device",
    memory=42,  # Without cuDNN, the unfolded input alone takes 31 GiB.
    reaches={"cuda-cudnn": "cudnn_convolution"},
    variants={"reported": {}, "small": Variant({"depth": 4, "height": 66, "width": 34}, memory=1)},
)
def conv3d_large_bf16(
    make: Make, *, channels: int = 16, depth: int = 124, height: int = 1282, width: int = 722
) -> Step:
    """A bfloat16 conv3d with a 1x3x3 kernel over a video of 1.8 billion elements."""
    conv = make.module(nn.Conv3d(channels, channels, (1, 3, 3)), torch.bfloat16).requires_grad_(
        False
    )
    x = make.randn(1, channels, depth, height, width, dtype=torch.bfloat16, on_device=True)
    planes = [(depth - 1) * index // 3 for index in range(4)]

    def step() -> dict[str, torch.Tensor]:
        return {"y": conv(x[:, :, planes]) if make.is_reference else conv(x)[:, :, planes]}

    return step
