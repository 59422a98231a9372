from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/53505",
    family="ctc",
    symptom="CUDNN_STATUS_NOT_SUPPORTED",
    differs="The values are random. torch now steers 256 labels round cuDNN.",
    workaround="Pass int64 labels, which steers round cuDNN.",
    variants={
        "reported": {},
        "labels_255": Variant({"labels": 255}, reaches={"cuda-cudnn": "cudnn_ctc_loss"}),
    },
)
def ctc_256_labels(make: Make, *, frames: int = 500, labels: int = 256) -> Step:
    """ctc_loss with one int32 target of exactly 256 labels."""
    criterion, logits = nn.CTCLoss(), make.randn(frames, 1, 10)
    target = torch.randint(1, 10, (labels,), dtype=torch.int32)

    def step() -> dict[str, torch.Tensor]:
        return {"loss": criterion(logits.log_softmax(2), target, [frames], [labels])}

    return step
