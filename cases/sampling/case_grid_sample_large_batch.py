from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/88380",
    family="sampling",
    symptom="CUDNN_STATUS_NOT_SUPPORTED",
    differs="The image and the grid are random.",
    workaround="Split the batch, or turn cuDNN off for the call.",
    devices="cuda",
    reference="same-device",
    memory=2,
    reaches={"cuda-cudnn": "cudnn_grid_sampler"},
    variants={"reported": {}, "batch_65535": {"batch": 65_535}},
)
def grid_sample_large_batch(
    make: Make, *, batch: int = 65_536, channels: int = 1, size: int = 16
) -> Step:
    """Bilinear, zero-padded grid_sample with align_corners=True on a batch of 65,536."""
    image = make.randn(batch, channels, size, size)
    grid = make.rand(batch, size, size, 2) * 2 - 1

    def step() -> dict[str, torch.Tensor]:
        return {"y": F.grid_sample(image, grid, align_corners=True)}

    return step
