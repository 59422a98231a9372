from __future__ import annotations

import torch
from torch.optim.lr_scheduler import ConstantLR, CosineAnnealingLR, SequentialLR

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/185872",
    family="optim",
    symptom="weight off by",
    differs=(
        "A warm-up and a cosine decay are chosen as the stages, and the weight that SGD reaches "
        "is compared."
    ),
    workaround="Leave out a stage that has no steps.",
    variants={"reported": {}, "one_step": {"warm_up": 1}},
)
def sequential_lr_no_warm_up(make: Make, *, warm_up: int = 0) -> Step:
    """SequentialLR with a milestone of 0, as when a warm-up is configured to have no steps."""
    start, grad = make.randn(8), make.randn(8)

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference:
            return {"weight": start - (0.2 * warm_up + 1 + 0.5) * grad}
        weight = start.clone()
        weight.grad = grad
        optimizer = torch.optim.SGD([weight], lr=1.0)
        stages = [ConstantLR(optimizer, 0.2, total_iters=warm_up), CosineAnnealingLR(optimizer, 2)]
        schedule = SequentialLR(optimizer, stages, milestones=[warm_up])
        for _ in range(warm_up + 2):
            optimizer.step()
            schedule.step()
        return {"weight": weight}

    return step
