from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/5044",
    family="conv",
    symptom="requires contiguous weight",
    differs="The penalty is the gradient's sum of squares.",
    workaround="Turn cuDNN off for the call.",
    reaches={"cuda-cudnn": "cudnn_convolution"},
    variants={"reported": {}, "first_order": {"second_order": False}},
)
def conv_transpose2d_gradient_penalty(
    make: Make, *, batch: int = 10, size: int = 5, second_order: bool = True
) -> Step:
    """Backward through the input gradient of a ConvTranspose2d."""
    conv = make.module(nn.ConvTranspose2d(3, 10, 3, padding=1))
    x = make.randn(batch, 3, size, size, requires_grad=True)

    def step() -> dict[str, torch.Tensor]:
        (slope,) = torch.autograd.grad(conv(x).sum(), x, create_graph=second_order)
        if not second_order:
            return {"slope": slope}
        return {"slope": slope, **make.grads(slope.square().sum(), {"weight": conv.weight})}

    return step
