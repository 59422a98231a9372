from __future__ import annotations

import torch
from torch.optim.lr_scheduler import ExponentialLR

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/102261",
    family="optim",
    symptom="weight off by",
    differs="The optimizer is SGD, gamma is 0.5, and the weight after the next step is compared.",
    workaround=(
        "Make the scheduler without last_epoch, and then load its state_dict and the optimizer's."
    ),
    variants={"reported": {}, "state_dict": {"by_last_epoch": False}},
)
def exponential_lr_resume(make: Make, *, by_last_epoch: bool = True) -> Step:
    """ExponentialLR is made anew with last_epoch, for an optimizer restored after one epoch."""
    start, grad = make.randn(8), make.randn(8)

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference:
            return {"weight": start - (1 + 0.5) * grad}
        weight = start.clone()
        weight.grad = grad
        first, resumed = (torch.optim.SGD([weight], lr=1.0) for _ in range(2))
        schedule = ExponentialLR(first, gamma=0.5)
        first.step()
        schedule.step()
        if not by_last_epoch:
            ExponentialLR(resumed, gamma=0.5).load_state_dict(schedule.state_dict())
        resumed.load_state_dict(first.state_dict())
        if by_last_epoch:
            ExponentialLR(resumed, gamma=0.5, last_epoch=0)
        resumed.step()
        return {"weight": weight}

    return step
