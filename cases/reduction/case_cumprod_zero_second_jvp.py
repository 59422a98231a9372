from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/196701",
    family="reduction",
    symptom="curvature off by",
    differs="There is one row of factors, and the direction is random.",
    workaround="Take both derivatives in reverse mode, or multiply the factors one by one.",
    min_torch="2.0",
    variants={"reported": {}, "no_zero": {"first": 0.5}},
)
def cumprod_zero_second_jvp(make: Make, *, first: float = 0.0) -> Step:
    """A second derivative of cumprod by forward mode inside forward mode, at a factor of zero."""
    point = make.tensor([first, 3.0, 4.0], torch.float64)
    direction = make.randn(3, dtype=torch.float64)

    def products(x: torch.Tensor) -> torch.Tensor:
        if make.is_reference:
            return torch.stack([x[0], x[0] * x[1], x[0] * x[1] * x[2]])
        return x.cumprod(0)

    def slope(x: torch.Tensor) -> torch.Tensor:
        return torch.func.jvp(products, (x,), (direction,))[1]

    def step() -> dict[str, torch.Tensor]:
        return dict(zip(("slope", "curvature"), torch.func.jvp(slope, (point,), (direction,))))

    return step
