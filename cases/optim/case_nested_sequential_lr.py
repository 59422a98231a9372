from __future__ import annotations

from typing import Any

import torch
from torch.optim.lr_scheduler import ConstantLR, SequentialLR

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/196243",
    family="optim",
    symptom="weight off by",
    differs="Each stage holds a constant rate, and the weight that SGD reaches is compared.",
    workaround="List all stages in one SequentialLR.",
    variants={"reported": {}, "flat": {"nested": False}},
)
def nested_sequential_lr(make: Make, *, nested: bool = True) -> Step:
    """A SequentialLR is the first stage of another."""
    start, grad, factors = make.randn(8), make.randn(8), (0.5, 0.125, 0.25)

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference:
            return {"weight": start - 2 * sum(factors) * grad}
        weight = start.clone()
        weight.grad = grad
        optimizer = torch.optim.SGD([weight], lr=1.0)
        stages: list[Any] = [ConstantLR(optimizer, each, total_iters=100) for each in factors]
        if nested:
            stages[:2] = [SequentialLR(optimizer, stages[:2], milestones=[2])]
        schedule = SequentialLR(optimizer, stages, milestones=[4] if nested else [2, 4])
        for _ in range(6):
            optimizer.step()
            schedule.step()
        return {"weight": weight}

    return step
