from __future__ import annotations

import torch
from torch import nn
from torch.nn import functional as F

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/pull/123193",
    family="ctc",
    symptom=("loss off by", "loss has the wrong Inf", "loss has NaN"),
    differs="Only the loss is checked.",
    workaround="Drop samples with no frames from the batch.",
    faults_gpu=True,
    threads=1,  # It reads the first sample's table, which a second thread may not have filled yet.
    variants={"reported": {}, "one_frame": Variant({"second_frames": 1}, faults_gpu=False)},
)
def ctc_no_frames(make: Make, *, frames: int = 4, second_frames: int = 0) -> Step:
    """ctc_loss where the second sample has no frames and no labels, so its loss must be zero."""
    criterion = nn.CTCLoss(reduction="none")
    log_probs, targets = make.randn(frames, 2, 5).log_softmax(2), make.tensor([[1], [1]])

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference and second_frames == 0:
            return {"loss": F.pad(criterion(log_probs[:, :1], targets[:1], [frames], [1]), (0, 1))}
        return {"loss": criterion(log_probs, targets, [frames, second_frames], [1, 0])}

    return step
