from __future__ import annotations

import math

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/LibreYOLO/libreyolo/pull/771",
    family="optim",
    symptom="the skipped step changed the next one",
    differs=(
        "The report trains a detector on a GPU. Here there is one parameter, and one loss is made "
        "infinite."
    ),
    workaround="Leave fused off for SGD with momentum under a GradScaler.",
    min_torch="2.4",
    variants={"reported": {}, "second_overflows": {"overflow_at": 1}},
)
def fused_sgd_skipped_first_step(make: Make, *, overflow_at: int = 0) -> Step:
    """Fused SGD with momentum, when GradScaler skips its first step for an overflow."""
    start, x = make.randn(4096), make.randn(4096)

    def step() -> dict[str, torch.Tensor]:
        one_step = start - 0.1 * x
        if make.is_reference:
            return {"weight": one_step}
        weight = start.clone().requires_grad_()
        optimizer = torch.optim.SGD([weight], lr=0.1, momentum=0.9, fused=True)
        scaler = torch.amp.GradScaler(make.device.type)
        for turn in range(2):
            optimizer.zero_grad()
            loss = (weight * x).sum() * (math.inf if turn == overflow_at else 1)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        # The momentum is unwritten memory. An assertion fails in one way, whatever that holds.
        assert torch.allclose(weight, one_step, atol=1e-3), "the skipped step changed the next one"
        return {"weight": weight}

    return step
