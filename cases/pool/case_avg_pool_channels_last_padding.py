from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/188344",
    family="pool",
    symptom="grad_x off by",
    differs="The values and the upstream gradient are random.",
    workaround="Make the input contiguous, or pad it beforehand.",
    variants={"reported": {}, "unpadded": {"padding": 0}},
)
def avg_pool_channels_last_padding(make: Make, *, size: int = 4, padding: int = 1) -> Step:
    """Backward of padded avg_pool2d on a float64 channels_last input."""
    x = make.randn(1, 2, size, size, dtype=torch.float64)
    if not make.is_reference:
        x = x.contiguous(memory_format=torch.channels_last)
    x.requires_grad_()

    def step() -> dict[str, torch.Tensor]:
        y = F.avg_pool2d(x, 2, stride=1, padding=padding)
        return {"y": y, **make.grads(y, {"x": x})}

    return step
