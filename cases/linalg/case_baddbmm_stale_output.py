from __future__ import annotations

import math

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/80588",
    family="linalg",
    symptom="y has NaN",
    differs="The report waits for fresh memory to hold NaN. Here out= holds it from the start.",
    workaround="Use torch.bmm, or pass zeros with beta=1.",
    variants={"reported": {}, "size_8": {"size": 8}},
)
def baddbmm_stale_output(make: Make, *, size: int = 1) -> Step:
    """baddbmm of small matrices with beta=0, into memory that holds NaN."""
    left, right = make.randn(1, size, size), make.randn(1, size, size)

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference:
            return {"y": left @ right}
        stale = torch.full_like(left, math.nan)
        return {"y": torch.baddbmm(torch.zeros_like(left), left, right, beta=0, out=stale)}

    return step
