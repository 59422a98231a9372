from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/4500",
    family="conv",
    symptom="off by",
    differs="The report names failing tests; the shapes are adapted.",
    workaround="Turn cuDNN off for the call.",
    reaches={"cuda-cudnn": "cudnn_convolution"},
    variants={"reported": {}, "grouped": {"dilation": 1, "groups": 2}},
)
def conv_transpose_double_backward(make: Make, *, dilation: int = 2, groups: int = 1) -> Step:
    """A float64 second derivative of a transposed convolution, fed by an expanded gradient."""
    conv = nn.ConvTranspose2d(2, 4, 3, 2, 1, groups=groups, bias=False, dilation=dilation)
    conv = make.module(conv, torch.float64)
    x = make.randn(2, 2, 6, 7, dtype=torch.float64, requires_grad=True)

    def step() -> dict[str, torch.Tensor]:
        slopes = torch.autograd.grad(conv(x).square().sum(), (x, conv.weight), create_graph=True)
        return make.grads(slopes[0].sum() + slopes[1].sum(), {"x": x, "weight": conv.weight})

    return step
