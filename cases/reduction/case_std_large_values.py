from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/pull/184151",
    family="reduction",
    symptom=("y has the wrong Inf", "y has NaN"),
    differs="The values follow the seed of the run.",
    workaround="Take the standard deviation in float64.",
    variants={"reported": {}, "spread_1e17": {"spread": 1e17}},
)
def std_large_values(make: Make, *, count: int = 1000, spread: float = 1e19) -> Step:
    """std of float32 values near 1e20, which fits float32 though their sum of squares does not."""
    x = make.tensor((torch.randn(count) + 10) * spread)

    def step() -> dict[str, torch.Tensor]:
        return {"y": x.std()}

    return step
