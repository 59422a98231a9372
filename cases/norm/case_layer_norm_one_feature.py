from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/188372",
    family="norm",
    symptom="grad_weight off by",
    differs="There are eight rows of random size.",
    workaround="Drop the norm: over one feature it returns its bias.",
    variants={"reported": {}, "unit_scale": {"scale": 1}},
)
def layer_norm_one_feature(make: Make, *, rows: int = 8, scale: int = 1_000_000) -> Step:
    """layer_norm over one feature near a million, whose weight must get a gradient of zero."""
    x = make.tensor((1 + torch.rand(rows, 1)) * scale)
    weight, bias = make.tensor([2.0], requires_grad=True), make.tensor([3.0], requires_grad=True)

    def step() -> dict[str, torch.Tensor]:
        y = (x - x) * weight + bias if make.is_reference else F.layer_norm(x, (1,), weight, bias)
        return {"y": y, **make.grads(y, {"weight": weight, "bias": bias})}

    return step
