from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/pull/195870",
    family="ctc",
    symptom="too many resources requested for launch",
    differs="The frames, batch and classes are adapted.",
    workaround="Compute the loss in float32.",
    reaches={"cuda": "_ctc_loss"},
    variants={"reported": {}, "labels_191": {"labels": 191}},
)
def ctc_float64_long_target(make: Make, *, frames: int = 400, labels: int = 192) -> Step:
    """Native ctc_loss in float64, with int64 targets of 192 labels."""
    criterion, logits = nn.CTCLoss(reduction="none"), make.randn(frames, 4, 20, dtype=torch.float64)
    targets = make.randint(1, 20, (4, labels))

    def step() -> dict[str, torch.Tensor]:
        return {"loss": criterion(logits.log_softmax(2), targets, [frames] * 4, [labels] * 4)}

    return step
