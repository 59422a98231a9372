from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/pull/165534",
    family="pool",
    symptom="y off by",
    differs="The shapes are adapted.",
    workaround="Pool in float32.",
    min_torch="2.1",
    variants={"reported": {}, "small_windows": {"size": 4}},
)
def adaptive_avg_pool3d_bf16(make: Make, *, size: int = 32) -> Step:
    """bfloat16 adaptive_avg_pool3d over windows of thousands of positive values."""
    x = make.rand(1, 2, size, size, size, dtype=torch.bfloat16)

    def step() -> dict[str, torch.Tensor]:
        return {"y": F.adaptive_avg_pool3d(x, 2)}

    return step
