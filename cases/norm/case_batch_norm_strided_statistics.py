from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/33867",
    family="norm",
    symptom=("running_mean off by", "running_var off by"),
    differs="The report reads torch's source, and gives no shapes.",
    workaround="Keep the running statistics contiguous.",
    reaches={"cuda-cudnn": "cudnn_batch_norm"},
    variants={"reported": {}, "contiguous": {"contiguous": True}},
)
def batch_norm_strided_statistics(
    make: Make, *, channels: int = 4, contiguous: bool = False
) -> Step:
    """Training batch_norm whose running statistics are strided views: they must be updated."""
    x = make.randn(8, channels, 5, 5) * 3 + 2
    weight, bias = make.randn(channels), make.randn(channels)
    initial = make.rand(channels, 2) + 0.5

    def step() -> dict[str, torch.Tensor]:
        mean, variance = initial.clone().unbind(1)
        if contiguous or make.is_reference:
            mean, variance = mean.contiguous(), variance.contiguous()
        y = F.batch_norm(x, mean, variance, weight, bias, training=True)
        return {"y": y, "running_mean": mean, "running_var": variance}

    return step
