from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/pull/176234",
    family="norm",
    symptom="derivative off by",
    differs="A clear refusal passes, as it is no longer silent.",
    workaround="Write the norm out with mean and var.",
    variants={"reported": {}, "second": {"order": 2}},
)
def layer_norm_third_derivative(make: Make, *, features: int = 6, order: int = 3) -> Step:
    """The third derivative of layer_norm, in float64."""
    x = make.randn(3, features, dtype=torch.float64, requires_grad=True)
    direction = make.randn(3, features, dtype=torch.float64)

    def derivative(y: torch.Tensor) -> dict[str, torch.Tensor]:
        for _ in range(order):
            (y,) = torch.autograd.grad((y * direction).square().sum(), x, create_graph=True)
        return {"derivative": y}

    def step() -> dict[str, torch.Tensor]:
        try:
            if not make.is_reference:
                return derivative(F.layer_norm(x, (features,)))
        except RuntimeError as refusal:
            if "3rd+ order" not in str(refusal):
                raise
            make.note("torch refuses a third derivative, so the norm was written out")
        variance = x.var(1, unbiased=False, keepdim=True)
        return derivative((x - x.mean(1, keepdim=True)) / (variance + 1e-5).sqrt())

    return step
