from __future__ import annotations

import torch
from torch import nn
from torch.nn import functional as F

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/80569",
    family="norm",
    symptom="SIGABRT",
    differs="The shapes are adapted. The heap is damaged, so not every run aborts.",
    workaround="Write g * v / v.norm() out.",
    devices="cpu",
    fresh=True,
    variants={"reported": {}, "first_axis": Variant({"last_axis": False}, fresh=False)},
)
def weight_norm_last_dim(
    make: Make, *, channels: int = 16, kernel: int = 8, last_axis: bool = True
) -> Step:
    """Backward through a grouped Conv1d under weight_norm over its last axis."""
    conv = make.module(nn.Conv1d(channels, channels, kernel, padding=kernel // 2, groups=2))
    axis, other_axes = (2, (0, 1)) if last_axis else (0, (1, 2))
    conv = nn.utils.weight_norm(conv, dim=axis)
    x = make.randn(2, channels, 4)

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference:
            g, v = conv.get_parameter("weight_g"), conv.get_parameter("weight_v")
            weight = g * v / v.square().sum(other_axes, keepdim=True).sqrt()
            y = F.conv1d(x, weight, conv.bias, padding=kernel // 2, groups=2)
        else:
            y = conv(x)
        return {"y": y, **make.grads(y, conv)}

    return step
