from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, Tolerance, case


@case(
    source="https://github.com/pytorch/pytorch/issues/21680",
    family="ctc",
    symptom=("has NaN", "loss off by"),
    differs="The values are random, over 20 frames and 2,000 classes.",
    workaround="Pass int64 labels, which steers round cuDNN.",
    reaches={"cuda-cudnn": "cudnn_ctc_loss"},
    tolerance={
        "grad_logits": Tolerance(1e-3, "it is exp of a float32 difference of sums near 150")
    },
    variants={"reported": {}, "one_label": {"first": 1}},
)
def ctc_empty_target(make: Make, *, frames: int = 20, classes: int = 2000, first: int = 0) -> Step:
    """ctc_loss on a batch whose first target is empty, with backward from the second loss."""
    criterion = nn.CTCLoss(reduction="none")
    logits = make.randn(frames, 2, classes, requires_grad=True)
    targets = torch.randint(1, classes, (first + 13,), dtype=torch.int32)

    def step() -> dict[str, torch.Tensor]:
        loss = criterion(logits.log_softmax(2), targets, [frames, frames], [first, 13])
        return {"loss": loss, **make.grads(loss[1], {"logits": logits})}

    return step
