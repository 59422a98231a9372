from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/89836",
    family="sampling",
    symptom="y off by",
    differs=(
        "The report is about CUDA; the CPU kernel fails too. There are 2 images of 64x64, not 32 "
        "of 16x16, which makes the error larger."
    ),
    workaround="Sample in float32.",
    variants={
        "reported": {},
        "bfloat16": {"dtype": torch.bfloat16},
        "float32": {"dtype": torch.float32},
    },
    min_torch="2.6",
)
def grid_sample_half_positions(make: Make, *, dtype: torch.dtype = torch.float16) -> Step:
    """Bilinear grid_sample of a noisy float16 image, where a position must not be rounded."""
    image = make.randn(2, 8, 64, 64, dtype=dtype)
    grid = make.rand(2, 8, 8, 2, dtype=dtype)

    def step() -> dict[str, torch.Tensor]:
        return {"y": F.grid_sample(image, grid, align_corners=False)}

    return step
