from __future__ import annotations

import torch
from torch import nn
from torch.nn import functional as F

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/87354",
    family="conv",
    symptom="y off by",
    differs="Eight rows of the last plane are random and are checked; the others are zeros.",
    workaround="Split the depth.",
    devices="cuda",
    memory=26,
    variants={"reported": {}, "depth_256": Variant({"depth": 256}, memory=14)},
)
def conv3d_pointwise_2g_input(make: Make, *, depth: int = 512, height: int = 512) -> Step:
    """A pointwise Conv3d from 32 channels to one on 2**31 elements, which gave only zeros."""
    conv = make.module(nn.Conv3d(32, 1, 1, bias=False))
    last = make.rand(1, 32, 1, 8, 256)
    x = last if make.is_reference else F.pad(last, (0, 0, height - 8, 0, depth - 1, 0))

    def step() -> dict[str, torch.Tensor]:
        return {"y": conv(x)[0, 0, -1, -8:]}

    return step
