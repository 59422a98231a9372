from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/190758",
    family="compiler",
    symptom="another dropout mask",
    differs="The model is one dropout, and the two masks are compared directly.",
    workaround="Leave activation_memory_budget at 1.",
    variants={"reported": {}, "full_budget": {"budget": 1.0}},
    reference=None,
    min_torch="2.4",
    compiled=True,
)
def compile_memory_budget_dropout(make: Make, *, budget: float = 0.0) -> Step:
    """Dropout under an activation memory budget, which makes the backward draw a new mask."""
    from torch._functorch import config

    x = (make.rand(256) + 1).requires_grad_()
    run = make.compile(lambda x: F.dropout(x, 0.5))

    def step() -> dict[str, torch.Tensor]:
        with config.patch(activation_memory_budget=budget):
            y = run(x)
            (grad,) = torch.autograd.grad(y.sum(), x)
        assert torch.equal(y == 0, grad == 0), "the backward used another dropout mask"
        return {"y": y, "grad_x": grad}

    return step
