from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    kind="found",
    family="norm",
    symptom=("grad_bias", "does not have a device", "undefined", "Undefined", "at index 2"),
    workaround="Pass a weight of ones.",
    variants={"reported": {}, "with_weight": {"has_weight": True}},
)
def batch_norm_bias_without_weight(make: Make, *, has_weight: bool = False) -> Step:
    """Backward of a batch_norm that has a bias and no weight."""
    x, bias = make.randn(4, 3, 5, 5, requires_grad=True), make.randn(3, requires_grad=True)
    weight = make.tensor(torch.ones(3)) if has_weight or make.is_reference else None

    def step() -> dict[str, torch.Tensor]:
        y = F.batch_norm(x, None, None, weight, bias, training=True)
        return {"y": y, **make.grads(y, {"x": x, "bias": bias})}

    return step
