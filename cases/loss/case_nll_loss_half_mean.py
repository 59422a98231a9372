from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/29429",
    family="loss",
    symptom=("loss has NaN", "loss off by", "loss has the wrong Inf"),
    differs="Two images are kept of 32. The report is about CUDA.",
    workaround='Pass reduction="none" and take the mean, or use float32.',
    min_torch="2.5",
    variants={"reported": {}, "size_128": {"size": 128}},
)
def nll_loss_half_mean(make: Make, *, batch: int = 2, size: int = 256) -> Step:
    """The mean float16 nll_loss over more pixels than float16 can count."""
    scores = make.rand(batch, 4, size, size, dtype=torch.float16)
    classes = make.randint(4, (batch, size, size))

    def step() -> dict[str, torch.Tensor]:
        return {"loss": F.nll_loss(scores, classes)}

    return step
