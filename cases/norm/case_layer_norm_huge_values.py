from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/pull/178123",
    family="norm",
    symptom=("y off by", "y has NaN"),
    differs="Of the report's four norms, layer_norm is kept.",
    workaround="Scale the input down first, or normalise in float64.",
    variants={"reported": {}, "exponent_18": {"exponent": 18}},
)
def layer_norm_huge_values(make: Make, *, features: int = 16, exponent: int = 30) -> Step:
    """layer_norm of float32 values near 1e30, whose squares overflow though the result does not."""
    x = make.tensor(torch.randn(4, features) * 10.0**exponent)

    def step() -> dict[str, torch.Tensor]:
        return {"y": F.layer_norm(x, (features,))}

    return step
