from __future__ import annotations

import math

import torch

from torchrepro import Make, Step, case


@case(
    kind="found",
    family="special",
    symptom="y off by",
    workaround="Use scipy.special, where more than five digits matter.",
    variants={"reported": {}, "at_minus_one": {"x": -1.0}},
    devices="cpu",
)
def airy_float64_digits(make: Make, *, x: float = -2.125) -> Step:
    """The Airy function Ai in float64, just below -2.09, where its kernel changes formulas."""
    point = make.tensor([x], torch.float64)

    def step() -> dict[str, torch.Tensor]:
        if not make.is_reference:
            return {"y": torch.special.airy_ai(point)}
        # The Maclaurin series follows from y'' = x y.
        terms = [3 ** (-2 / 3) / math.gamma(2 / 3), -(3 ** (-1 / 3)) / math.gamma(1 / 3), 0.0]
        for power in range(3, 60):
            terms.append(terms[power - 3] / (power * (power - 1)))
        return {"y": torch.stack([each * point**at for at, each in enumerate(terms)]).sum(0)}

    return step
