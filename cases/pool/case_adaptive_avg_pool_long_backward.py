from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/70701",
    family="pool",
    symptom="sharedMemPerBlock",
    differs="The batch is adapted.",
    workaround="Make the input contiguous.",
    devices="cuda",
    variants={"reported": {}, "contiguous": {"contiguous": True, "channels": 16}},
)
def adaptive_avg_pool_long_backward(
    make: Make, *, length: int = 5000, channels: int = 256, out: int = 256, contiguous: bool = False
) -> Step:
    """Backward of adaptive average pooling from 5,000 positions, with channels stored innermost."""
    x = make.randn(2, length, channels, requires_grad=True)

    def step() -> dict[str, torch.Tensor]:
        rows = x.transpose(1, 2)
        y = F.adaptive_avg_pool1d(rows.contiguous() if contiguous else rows, out)
        return {"y": y, **make.grads(y, {"x": x})}

    return step
