from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    kind="found",
    family="compiler",
    compiled=True,
    symptom="grad_x off by",
    workaround="Leave this block uncompiled.",
    variants={"reported": {}, "unpadded": {"is_padded": False}},
    min_torch="2.0",
)
def compile_circular_pad_norm_gradient(make: Make, *, is_padded: bool = True) -> Step:
    """A circular padding, a strided 1x1 convolution and an instance norm, with two readers."""
    x = make.randn(2, 17, 4, 8, requires_grad=True)
    weight, bias = make.randn(17, 17, requires_grad=True), make.randn(17, requires_grad=True)

    def block(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> list[torch.Tensor]:
        x = F.pad(x, (1, 0, 0, 1), "circular") if is_padded else x
        y = F.instance_norm(F.pad(F.conv2d(x, weight[:, :, None, None], bias, 2), (1, 1)))
        return [y * 2, y.logsumexp(1)]

    run = make.compile(block)

    def step() -> dict[str, torch.Tensor]:
        doubled, pooled = run(x, weight, bias)
        return make.grads(doubled + pooled[:, None], {"x": x})

    return step
