from __future__ import annotations

import math

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/176910",
    family="ctc",
    symptom=("loss has the wrong Inf", "loss has NaN", "loss off by"),
    differs="The gradient is checked beside the loss.",
    workaround="Pass int64 labels, which steers round cuDNN.",
    reaches={"cuda-cudnn": "cudnn_ctc_loss"},
    variants={"reported": {}, "int64_labels": Variant({"int32": False}, reaches={})},
)
def ctc_zero_infinity(make: Make, *, int32: bool = True) -> Step:
    """ctc_loss with zero_infinity=True and int32 labels, where the label has probability 0."""
    log_probs = make.tensor([[[0.0, -math.inf]]], requires_grad=True)
    one = make.tensor([1], torch.int32 if int32 else torch.int64)

    def step() -> dict[str, torch.Tensor]:
        loss = F.ctc_loss(log_probs, one, one, one, reduction="sum", zero_infinity=True)
        return {"loss": loss, **make.grads(loss, {"log_probs": log_probs})}

    return step
