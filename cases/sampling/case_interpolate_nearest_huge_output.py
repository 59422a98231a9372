from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/141831",
    family="sampling",
    symptom=("y off by", "INT_MAX"),
    differs="The image is random, and a corner of the last sample is checked.",
    workaround="Make the input contiguous.",
    devices="cuda",
    reference="same-device",
    memory=14,
    faults_gpu=True,
    variants={"reported": {}, "batch_16": {"batch": 16}},
)
def interpolate_nearest_huge_output(make: Make, *, batch: int = 17, size: int = 512) -> Step:
    """Nearest doubling of bfloat16 channels_last images into more than 2**32 elements."""
    x = make.randn(batch, size, size, 256, dtype=torch.bfloat16, on_device=True).permute(0, 3, 1, 2)

    def step() -> dict[str, torch.Tensor]:
        y = F.interpolate(
            x[-1:, :, -8:, -8:].contiguous() if make.is_reference else x, scale_factor=2.0
        )
        return {"y": y[-1, :, -16:, -16:]}

    return step
