from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    kind="found",
    family="loss",
    symptom="loss has the wrong Inf",
    workaround="Use F.softplus(-target * x).",
    variants={"reported": {}, "margin_50": {"margin": 50.0}},
    devices="cpu",
)
def soft_margin_loss_overflow(make: Make, *, margin: float = 100.0) -> Step:
    """soft_margin_loss of a confident wrong answer, whose exponential overflows float32."""
    x, target = make.tensor([-margin, 1.0]), make.tensor([1.0, 1.0])

    def step() -> dict[str, torch.Tensor]:
        return {"loss": F.soft_margin_loss(x, target)}

    return step
