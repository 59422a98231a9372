from __future__ import annotations

import math

import torch
from torch import nn

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/63224",
    family="norm",
    symptom="y off by",
    differs="The values are random.",
    workaround="Make the input contiguous.",
    variants={"reported": {}, "contiguous": {"contiguous": True}},
)
def batch_norm_permuted_eval(make: Make, *, height: int = 3, contiguous: bool = False) -> Step:
    """BatchNorm2d in eval on a one-pixel-wide input whose channel and height axes were swapped."""
    norm = make.module(nn.BatchNorm2d(2)).eval()
    x = make.randn(1, height, 2, 1).permute(0, 2, 1, 3)
    if contiguous:
        x = x.contiguous()

    def step() -> dict[str, torch.Tensor]:
        return {"y": x / math.sqrt(1 + norm.eps) if make.is_reference else norm(x)}

    return step
