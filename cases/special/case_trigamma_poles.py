from __future__ import annotations

import math

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/186640",
    family="special",
    symptom="y has the wrong Inf",
    differs="Only order 1 is tried.",
    workaround="Fill in infinity where the input is a whole number below 1.",
    variants={"reported": {}, "between_poles": {"shift": 0.5}},
)
def trigamma_poles(make: Make, *, shift: float = 0.0) -> Step:
    """polygamma of order 1 at negative whole numbers, which are its poles."""
    x = make.tensor([-1.0, -2.0, -3.0, -10.0]) + shift

    def step() -> dict[str, torch.Tensor]:
        y = torch.special.polygamma(1, x)
        return {"y": y.masked_fill(x == x.round(), math.inf) if make.is_reference else y}

    return step
