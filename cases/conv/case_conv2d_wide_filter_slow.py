from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Control, Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/146096",
    family="conv",
    symptom="step time far above",
    differs=(
        "It is measured against benchmark mode, not against torch 2.3. A corner of the output is "
        "checked."
    ),
    workaround="Turn benchmark mode on.",
    devices="cuda",
    memory=6,
    reaches={"cuda-cudnn": "cudnn_convolution"},
    variants={
        "reported": Variant(control=Control("autotuned", 5)),
        "autotuned": {"autotune": True},
    },
)
def conv2d_wide_filter_slow(
    make: Make, *, batch: int = 75, size: int = 572, autotune: bool = False
) -> Step:
    """One 51x51 filter over 75 single-channel images, on the kernel that cuDNN picks untimed."""
    if autotune:
        torch.backends.cudnn.benchmark = True
    x, weight = make.randn(batch, 1, size, size), make.randn(1, 1, 51, 51)

    def step() -> dict[str, torch.Tensor]:
        y = F.conv2d(x[-2:, :, -82:, -82:] if make.is_reference else x, weight)
        return {"y": y[-2:, :, -32:, -32:]}

    return step
