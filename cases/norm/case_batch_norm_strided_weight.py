from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    kind="found",
    family="norm",
    symptom="grad_x off by",
    workaround="Make the weight contiguous.",
    variants={"reported": {}, "contiguous": {"stride": 1}},
)
def batch_norm_strided_weight(make: Make, *, stride: int = 2) -> Step:
    """Backward of batch_norm whose weight is every second element of a longer tensor."""
    x = make.randn(8, 3, requires_grad=True)
    weight = make.randn(3 * stride)[::stride]

    def step() -> dict[str, torch.Tensor]:
        y = F.batch_norm(
            x, None, None, weight.contiguous() if make.is_reference else weight, training=True
        )
        return {"y": y, **make.grads(y, {"x": x})}

    return step
