from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/181723",
    family="graphs",
    symptom=("grad_weight off by", "grad_bias off by"),
    differs="The model is one linear layer, and there are two micro-batches.",
    workaround="Give each parameter a gradient of zeros first, and never set it to None.",
    devices="cuda",
    variants={"reported": {}, "zeroed": {"set_to_none": False}},
)
def graphed_grad_accumulation(make: Make, *, width: int = 32, set_to_none: bool = True) -> Step:
    """Accumulating gradients through make_graphed_callables, whose replay overwrites the first."""
    layer = make.module(nn.Linear(width, width))
    batches = [(make.randn(8, width), make.randn(8, width)) for _ in range(2)]
    if make.device.type == "cuda" and not make.is_reference:
        torch.cuda.make_graphed_callables(layer, (make.randn(8, width),))  # It replaces `forward`.

    def step() -> dict[str, torch.Tensor]:
        for each in layer.parameters():
            each.grad = None if set_to_none else torch.zeros_like(each)
        for x, upstream in batches:
            layer(x).backward(upstream)
        assert layer.weight.grad is not None
        assert layer.bias.grad is not None
        return {"grad_weight": layer.weight.grad, "grad_bias": layer.bias.grad}

    return step
