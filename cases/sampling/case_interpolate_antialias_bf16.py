from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/175489",
    family="sampling",
    symptom="not implemented for 'BFloat16'",
    differs="Only the bilinear mode is kept.",
    workaround="Resize in float32.",
    min_torch="1.11",
    variants={"reported": {}, "float32": {"half": False}},
)
def interpolate_antialias_bf16(
    make: Make, *, size: int = 10, out: int = 20, half: bool = True
) -> Step:
    """Antialiased bilinear resizing of a bfloat16 image."""
    dtype = torch.bfloat16 if half else torch.float32
    image = make.randn(1, 3, size, size, dtype=dtype)

    def step() -> dict[str, torch.Tensor]:
        return {
            "y": F.interpolate(
                image, (out, out), mode="bilinear", align_corners=False, antialias=True
            )
        }

    return step
