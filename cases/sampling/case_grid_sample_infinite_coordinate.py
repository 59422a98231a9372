from __future__ import annotations

import math

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/24823",
    family="sampling",
    symptom="y has NaN",
    differs="Only the report's infinite coordinate under zero padding is kept.",
    workaround="Clamp the grid to a finite range.",
    variants={"reported": {}, "finite": {"finite": True}},
)
def grid_sample_infinite_coordinate(make: Make, *, size: int = 3, finite: bool = False) -> Step:
    """grid_sample with zero padding at an infinite coordinate, which lies outside the image."""
    image, grid = make.randn(1, 1, size, size), make.rand(1, size, size, 2) - 0.5
    grid[0, 0, 0, 0] = 100 if finite or make.is_reference else math.inf

    def step() -> dict[str, torch.Tensor]:
        return {"y": F.grid_sample(image, grid, align_corners=False)}

    return step
