from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/152816",
    family="conv",
    symptom="canUse32BitIndexMath",
    differs="The last 64 rows are checked.",
    workaround="Tile the image, or keep cuDNN on.",
    devices="cuda",
    reference="same-device",
    memory=22,
    variants={"reported": {}, "size_32767": {"size": 32_767}},
)
def conv2d_depthwise_huge_image(make: Make, *, size: int = 32_800) -> Step:
    """A float16 depthwise convolution on one image of more than 2**31 elements."""
    conv = make.module(nn.Conv2d(2, 2, 3, padding=1, groups=2), torch.float16)
    x = make.randn(1, 2, size, size, dtype=torch.float16, on_device=True)

    def step() -> dict[str, torch.Tensor]:
        return {"y": conv(x[:, :, -65:] if make.is_reference else x)[:, :, -64:]}

    return step
