from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    kind="found",
    family="optim",
    symptom="weight off by",
    workaround="Give the gradient the layout of its parameter, or leave fused off.",
    variants={"reported": {}, "contiguous": {"transposed": False}},
    devices="cpu",
    min_torch="2.4",
)
def fused_adam_transposed_gradient(make: Make, *, transposed: bool = True) -> Step:
    """A fused Adam step on the CPU, with a gradient that is laid out unlike its parameter."""
    start, gradient = make.randn(4, 4), make.randn(4, 4)

    def step() -> dict[str, torch.Tensor]:
        weight = start.clone()
        weight.grad = gradient.t() if transposed else gradient
        torch.optim.Adam([weight], lr=0.1, fused=not make.is_reference).step()
        return {"weight": weight}

    return step
