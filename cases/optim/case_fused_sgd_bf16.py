from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/191763",
    family="optim",
    symptom="change off by",
    differs="Only bfloat16 is tried, with random values.",
    workaround="Leave fused off on the CPU.",
    min_torch="2.4",
    variants={"reported": {}, "size_7": {"size": 7}},
)
def fused_sgd_bf16(make: Make, *, size: int = 64) -> Step:
    """Fused SGD on a bfloat16 parameter that is long enough to fill a vector register."""
    start, grad = (make.randn(size, dtype=torch.bfloat16) for _ in range(2))

    def step() -> dict[str, torch.Tensor]:
        weight = start.clone()
        weight.grad = grad.clone()
        torch.optim.SGD([weight], lr=0.5, fused=not make.is_reference).step()
        return {"change": weight - start}

    return step
