from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/120406",
    family="conv",
    symptom="SIGSEGV",
    differs="The input's shape is not the report's.",
    workaround="Turn oneDNN off for the call.",
    reaches={"cpu-onednn": "onednn"},
    variants={"reported": {}, "short_kernel": {"kernel": 3, "size": 16}},
)
def conv3d_depthwise_long_kernel(
    make: Make, *, size: int = 48, width: int = 62, kernel: int = 15
) -> Step:
    """A depthwise conv3d with a 1x1x15 kernel, as in a separable blur."""
    x, weight = make.randn(1, 3, size, size, width), make.randn(3, 1, 1, 1, kernel)

    def step() -> dict[str, torch.Tensor]:
        return {"y": F.conv3d(x, weight, groups=3)}

    return step
