from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/pull/92671",
    family="norm",
    symptom=("grad_x off by", "memory format"),
    differs="The shapes are adapted.",
    workaround="Give the input and its upstream gradient one memory format.",
    variants={"reported": {}, "contiguous": {"contiguous": True}},
)
def group_norm_mixed_layout_backward(
    make: Make, *, channels: int = 8, size: int = 6, contiguous: bool = False
) -> Step:
    """GroupNorm backward on a channels_last input, with a contiguous upstream gradient."""
    norm, x = make.module(nn.GroupNorm(2, channels)), make.randn(2, channels, size, size)
    layout = torch.contiguous_format if contiguous or make.is_reference else torch.channels_last
    x = x.contiguous(memory_format=layout).requires_grad_()

    def step() -> dict[str, torch.Tensor]:
        return make.grads(norm(x), {"x": x, "weight": norm.weight})

    return step
