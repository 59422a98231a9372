from __future__ import annotations

import math

import torch

from torchrepro import Make, Step, case


@case(
    kind="found",
    family="special",
    symptom="y off by",
    workaround="Use scipy.special, where more than seven digits matter.",
    variants={"reported": {}, "at_one": {"x": 1.0}},
    devices="cpu",
)
def bessel_float64_digits(make: Make, *, x: float = 6.0) -> Step:
    """The Bessel function J1 in float64, a little beyond where its kernel changes formulas."""
    point = make.tensor([x], torch.float64)
    angles = make.tensor([(at + 0.5) * math.pi / 64 for at in range(64)], torch.float64)

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference:  # The midpoint rule is exact to the last place for Bessel's integral.
            return {"y": (angles - point * angles.sin()).cos().mean(0, keepdim=True)}
        return {"y": torch.special.bessel_j1(point)}

    return step
