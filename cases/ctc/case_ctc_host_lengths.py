from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/152421",
    family="ctc",
    symptom="CUDNN_STATUS_EXECUTION_FAILED",
    differs="The values are random, and only the loss is checked.",
    workaround="Pass int64 labels, which steers round cuDNN.",
    faults_gpu=True,
    variants={"reported": {}, "int64_labels": Variant({"int32": False}, faults_gpu=False)},
)
def ctc_host_lengths(
    make: Make, *, frames: int = 100, batch: int = 50, labels: int = 20, int32: bool = True
) -> Step:
    """ctc_loss with flat int32 labels and int32 length tensors, all left on the host."""
    logits = make.randn(frames, batch, 80)
    targets = torch.randint(1, 80, (batch * labels,), dtype=torch.int32 if int32 else torch.int64)
    lengths = [torch.full((batch,), each, dtype=torch.int32) for each in (frames, labels)]

    def step() -> dict[str, torch.Tensor]:
        return {
            "loss": F.ctc_loss(
                logits.log_softmax(2), targets, lengths[0], lengths[1], reduction="none"
            )
        }

    return step
