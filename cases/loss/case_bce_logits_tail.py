from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/195529",
    family="loss",
    symptom="scaled_loss off by",
    differs=(
        "The loss is divided by exp(logit), so that each right value is near 1. The gradient is "
        "left out."
    ),
    workaround="For a label of 0, use softplus of the logit.",
    variants={"reported": {}, "near_zero": {"highest": -1.0}},
)
def bce_logits_tail(make: Make, *, highest: float = -38.0) -> Step:
    """Binary cross entropy with logits near -40 and a label of 0, in float64."""
    logits = make.tensor([highest - below for below in range(4)], torch.float64)
    labels = torch.zeros_like(logits)

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference:
            loss = logits.exp().log1p()
        else:
            loss = F.binary_cross_entropy_with_logits(logits, labels, reduction="none")
        return {"scaled_loss": loss / logits.exp()}

    return step
