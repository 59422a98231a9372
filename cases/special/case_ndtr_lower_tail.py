from __future__ import annotations

import math

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/192295",
    family="special",
    symptom="scaled_cdf off by",
    differs="The result is multiplied by exp(z*z/2), so that no right value is tiny.",
    workaround="Use torch.erfc(-z / math.sqrt(2)) / 2, or torch.special.log_ndtr.",
    variants={"reported": {}, "near_the_mean": {"nearest": 0.5}},
)
def ndtr_lower_tail(make: Make, *, nearest: float = 9.0) -> Step:
    """The normal distribution function in float64, nine or more deviations below the mean."""
    z = make.tensor([-nearest * times for times in (1, 1.25, 2, 3)], torch.float64)

    def step() -> dict[str, torch.Tensor]:
        cdf = torch.erfc(-z / math.sqrt(2)) / 2 if make.is_reference else torch.special.ndtr(z)
        return {"scaled_cdf": cdf * (z * z / 2).exp()}

    return step
