from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/196700",
    family="norm",
    symptom="curvature off by",
    differs="The input is a random matrix.",
    workaround="Take one of the two derivatives in reverse mode, or write the norm out.",
    min_torch="2.0",
    variants={"reported": {}, "first_order": {"second_order": False}},
)
def layer_norm_second_jvp(make: Make, *, features: int = 4, second_order: bool = True) -> Step:
    """A second derivative of layer_norm by forward mode inside forward mode."""
    point, direction = (make.randn(3, features, dtype=torch.float64) for _ in range(2))

    def norm(x: torch.Tensor) -> torch.Tensor:
        if make.is_reference:
            return (x - x.mean(1, True)) / (x.var(1, unbiased=False, keepdim=True) + 0.25).sqrt()
        return F.layer_norm(x, (features,), eps=0.25)

    def slope(x: torch.Tensor) -> torch.Tensor:
        return torch.func.jvp(norm, (x,), (direction,))[1]

    def step() -> dict[str, torch.Tensor]:
        if not second_order:
            return {"slope": slope(point)}
        return dict(zip(("slope", "curvature"), torch.func.jvp(slope, (point,), (direction,))))

    return step
