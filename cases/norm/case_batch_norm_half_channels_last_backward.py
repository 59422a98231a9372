from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/147303",
    family="norm",
    symptom=("grad_x has NaN", "grad_x off by", "grad_x has the wrong Inf"),
    differs="The batch is 8, not 16.",
    workaround="Make the input contiguous.",
    min_torch="2.2",
    variants={"reported": {}, "contiguous": {"channels_last": False}},
)
def batch_norm_half_channels_last_backward(
    make: Make, *, batch: int = 8, size: int = 224, channels_last: bool = True
) -> Step:
    """Backward of BatchNorm2d on float16 channels_last images, with a contiguous gradient."""
    norm = make.module(nn.BatchNorm2d(3))
    x, upstream = (make.rand(batch, 3, size, size, dtype=torch.float16) for _ in range(2))
    if channels_last and not make.is_reference:
        x = x.contiguous(memory_format=torch.channels_last)
    x.requires_grad_()

    def step() -> dict[str, torch.Tensor]:
        return make.grads(norm(x), {"x": x}, upstream)

    return step
