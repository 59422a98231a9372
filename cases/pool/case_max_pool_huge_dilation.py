from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/189664",
    family="pool",
    symptom="illegal memory access",
    differs="The values are random.",
    workaround="Use a dilation of 1 with a kernel of 1.",
    faults_gpu=True,
    variants={"reported": {}, "dilation_1": Variant({"dilation": 1}, faults_gpu=False)},
)
def max_pool_huge_dilation(make: Make, *, size: int = 24, dilation: int = 2**31 - 1) -> Step:
    """max_pool2d with kernel 1 and the largest 32-bit dilation, which must change nothing."""
    x = make.randn(5, 10, size, size)

    def step() -> dict[str, torch.Tensor]:
        return {
            "y": x if make.is_reference else F.max_pool2d(x, 1, dilation=dilation, ceil_mode=True)
        }

    return step
