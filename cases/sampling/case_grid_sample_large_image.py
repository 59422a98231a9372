from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/7258",
    family="sampling",
    symptom="CUDNN_STATUS_EXECUTION_FAILED",
    differs="The image is smooth, so that rounding a coordinate does not count.",
    workaround="Turn cuDNN off for the call.",
    devices="cuda",
    reference="same-device",
    memory=2,
    reaches={"cuda-cudnn": "cudnn_grid_sampler"},
    variants={"reported": {}, "small": Variant({"size": 256}, memory=1)},
)
def grid_sample_large_image(make: Make, *, size: int = 4096) -> Step:
    """grid_sample of a 4096x4096 image on a grid of the same size."""
    wave = torch.linspace(0, 20, size)
    image = make.tensor(wave.sin()[:, None] * wave.cos())[None, None]
    grid = make.rand(1, size, size, 2) * 1.98 - 0.99

    def step() -> dict[str, torch.Tensor]:
        return {"y": F.grid_sample(image, grid, align_corners=True)}

    return step
