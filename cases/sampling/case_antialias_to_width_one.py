from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    kind="found",
    family="sampling",
    symptom="y off by",
    workaround="Resize the transposed image, or to a width of 2 or more.",
    variants={"reported": {}, "width_2": {"width": 2}},
)
def antialias_to_width_one(make: Make, *, width: int = 1) -> Step:
    """Antialiased bilinear interpolate to another height and a width of 1."""
    x = make.randn(1, 1, 3, 8)

    def step() -> dict[str, torch.Tensor]:
        def resized(image: torch.Tensor, *size: int) -> torch.Tensor:
            return F.interpolate(image, size, mode="bilinear", antialias=True)

        return {"y": resized(x.mT, width, 7).mT if make.is_reference else resized(x, 7, width)}

    return step
