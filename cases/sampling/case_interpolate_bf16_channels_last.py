from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/pull/83847",
    family="sampling",
    symptom=("y off by", "y has NaN"),
    differs="The image is random, and one eighth as high.",
    workaround="Make the image contiguous, or resize in float32.",
    min_torch="1.12",
    variants={"reported": {}, "float32": {"half": False}},
)
def interpolate_bf16_channels_last(
    make: Make, *, height: int = 40, width: int = 480, half: bool = True
) -> Step:
    """Bilinear doubling of a bfloat16 channels_last image more than 256 pixels wide."""
    dtype = torch.bfloat16 if half else torch.float32
    # A spare row keeps a stray read past the last pixel inside the tensor.
    rows = make.rand(1, height + 1, width, 3, dtype=dtype)
    image = rows[:, :height].view(-1).view(1, height, width, 3).permute(0, 3, 1, 2)

    def step() -> dict[str, torch.Tensor]:
        return {"y": F.interpolate(image, scale_factor=2.0, mode="bilinear", align_corners=False)}

    return step
