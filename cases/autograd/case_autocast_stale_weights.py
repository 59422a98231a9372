from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/X-GenGroup/Flow-Factory/pull/186",
    family="autograd",
    kind="limit",
    symptom="after off by",
    differs="One step of SGD on one linear layer stands for the training loop.",
    workaround="Leave the autocast block before each optimizer step, or pass cache_enabled=False.",
    variants={"reported": {}, "cache_cleared": {"clears": True}},
    isolate=True,
)
def autocast_stale_weights(make: Make, *, clears: bool = False) -> Step:
    """An optimizer steps inside an autocast block, which keeps its casts of the old weights."""
    x, start, grad = make.randn(16, 8), make.randn(4, 8), make.randn(4, 8)

    def step() -> dict[str, torch.Tensor]:
        weight = start.clone().requires_grad_()
        weight.grad = grad
        with make.autocast():
            before = F.linear(x, weight)
            torch.optim.SGD([weight], lr=1.0).step()
            if clears or make.is_reference:
                torch.clear_autocast_cache()
            return {"before": before, "after": F.linear(x, weight)}

    return step
