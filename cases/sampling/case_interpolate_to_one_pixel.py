from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/30565",
    family="sampling",
    symptom="y off by",
    differs="The values are random.",
    workaround="Use adaptive average pooling.",
    variants={"reported": {}, "to_2x2": {"out": 2}},
)
def interpolate_to_one_pixel(make: Make, *, channels: int = 1, out: int = 1) -> Step:
    """Bilinear interpolation of a 2x2 image to one pixel, which must be the mean of the four."""
    x = make.randn(1, channels, 2 * out, 2 * out)

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference and out == 1:
            return {"y": x.mean((2, 3), keepdim=True)}
        return {"y": F.interpolate(x, size=out, mode="bilinear", align_corners=False)}

    return step
