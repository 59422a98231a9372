from __future__ import annotations

import torch
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/162359",
    family="optim",
    symptom="weight off by",
    differs="The schedule has 4 steps, and the weight that SGD reaches is compared.",
    workaround="Give the optimizer its learning rate as a float.",
    variants={"reported": {}, "float_rate": {"is_tensor": False}},
)
def sequential_lr_tensor_rate(make: Make, *, is_tensor: bool = True) -> Step:
    """A warm-up and then a cosine decay in SequentialLR, with a tensor as the learning rate."""
    start, grad = make.randn(8), make.randn(8)

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference:
            return {"weight": start - (0.2 + 0.6 + 1 + 0.5) * grad}
        weight = start.clone()
        weight.grad = grad
        rate = torch.tensor(1.0) if is_tensor else 1.0
        optimizer = torch.optim.SGD([weight], lr=rate, foreach=False)
        stages = [LinearLR(optimizer, 0.2, total_iters=2), CosineAnnealingLR(optimizer, 2)]
        schedule = SequentialLR(optimizer, stages, milestones=[2])
        for _ in range(4):
            optimizer.step()
            schedule.step()
        return {"weight": weight}

    return step
