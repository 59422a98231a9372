from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/68868",
    family="conv",
    symptom="grad_weight off by",
    differs=(
        "The report's input is an attachment, so its shape is adapted, with 48 channels for 720."
    ),
    workaround="Turn oneDNN off for the call.",
    reaches={"cpu-onednn": "onednn"},
    variants={"reported": {}, "stride_2": {"stride": 2}},
)
def conv3d_grouped_weight_grad(
    make: Make, *, channels: int = 48, size: int = 5, stride: int = 4
) -> Step:
    """The weight gradient of a grouped, padded Conv3d whose stride is wider than its kernel."""
    conv = make.module(nn.Conv3d(channels, channels, 2, (stride, stride, 1), padding=1, groups=3))
    x = make.randn(2, channels, size, size, size)

    def step() -> dict[str, torch.Tensor]:
        return make.grads(conv(x), conv)

    return step
