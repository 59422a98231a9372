from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/32395",
    family="conv",
    symptom="CUDNN_STATUS_NOT_SUPPORTED",
    differs="The upstream gradient is random.",
    workaround="Make the input contiguous.",
    devices="cuda",
    reaches={"cuda-cudnn": "cudnn_convolution"},
    variants={"reported": {}, "contiguous": {"contiguous": True, "size": 64}},
)
def conv2d_permuted_backward(make: Make, *, size: int = 512, contiguous: bool = False) -> Step:
    """Backward of a 1x1 convolution on NHWC images permuted to NCHW."""
    conv = make.module(nn.Conv2d(3, 3, 1))
    x = make.randn(2, size, size, 3, requires_grad=True)

    def step() -> dict[str, torch.Tensor]:
        images = x.permute(0, 3, 1, 2)
        y = conv(images.contiguous() if contiguous else images)
        return {"y": y, **make.grads(y, {"x": x, "weight": conv.weight})}

    return step
