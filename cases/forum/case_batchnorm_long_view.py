from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/2917",
    symptom="CUDNN_STATUS_NOT_SUPPORTED",
    family="norm",
    differs="torch now steers a 2-D input round cuDNN, so a 3-D form is added at cuDNN's limit.",
    workaround="Keep the spatial axes, as (batch, 1, length), or turn cuDNN off for the call.",
    variants={
        "reported": {},
        "eval": {"training": False},
        "rows_880801": Variant({"rows": 880_801}, reaches={"cuda-cudnn": "cudnn_batch_norm"}),
        "rows_880802": {"rows": 880_802},
    },
)
def batchnorm_long_view(
    make: Make, *, height: int = 256, width: int = 512, training: bool = True, rows: int = 0
) -> Step:
    """BatchNorm1d over one feature and 2.6 million rows."""
    norm = make.module(nn.BatchNorm1d(1)).train(training)
    x = make.randn((rows, 1, 1) if rows else (1, 20, height, width), requires_grad=True)

    def step() -> dict[str, torch.Tensor]:
        y = norm(x if rows else x.view(-1, 1)).view_as(x)
        return {"y": y, **make.grads(y, {"x": x, "weight": norm.weight, "bias": norm.bias})}

    return step
