from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/196699",
    family="norm",
    symptom="curvature off by",
    differs="The input is random, and there is no weight.",
    workaround="Write the norm out with mean and var.",
    min_torch="2.0",
    variants={"reported": {}, "first_order": {"second_order": False}},
)
def batch_norm_second_jvp(make: Make, *, batch: int = 4, second_order: bool = True) -> Step:
    """A second derivative of batch_norm in training mode, by forward mode inside forward mode."""
    start, velocity = make.randn(2, batch, 2, 2, dtype=torch.float64)
    zero, one = make.tensor([0.0, 1.0], torch.float64)

    def along(time: torch.Tensor) -> torch.Tensor:
        x = start + time * velocity
        if make.is_reference:
            centred = x - x.mean((0, 2), keepdim=True)
            return centred / (centred.square().mean((0, 2), keepdim=True) + 0.25).sqrt()
        return F.batch_norm(x, None, None, training=True, eps=0.25)

    def step() -> dict[str, torch.Tensor]:
        if not second_order:
            return {"slope": torch.func.jvp(along, (zero,), (one,))[1]}
        found = torch.func.jvp(
            lambda time: torch.func.jvp(along, (time,), (one,))[1], (zero,), (one,)
        )
        return {"slope": found[0], "curvature": found[1]}

    return step
