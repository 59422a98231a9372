from __future__ import annotations

import math

import torch

from torchrepro import Make, Step, case


@case(
    kind="found",
    family="special",
    symptom="scaled off by",
    workaround="Use float64 down to a shape of 1e-8, and scipy.special.gammaincc below that.",
    variants={"reported": {}, "at_two": {"x": 2.0}},
)
def igammac_small_shape(make: Make, *, x: float = 0.5) -> Step:
    """igammac below 1.1, with a shape parameter so small that adding it to 1 changes nothing."""
    shape, point = make.tensor([1e-8]), make.tensor([x])
    # As the shape goes to zero, the result over it tends to the exponential integral E1.
    series = sum((-x) ** k / (k * math.factorial(k)) for k in range(1, 30))
    limit = make.tensor([-0.5772156649015329 - math.log(x) - series], torch.float64)

    def step() -> dict[str, torch.Tensor]:
        return {"scaled": limit if make.is_reference else torch.igammac(shape, point) / shape}

    return step
