from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/195422",
    family="compiler",
    symptom="x off by",
    differs="The values are random.",
    workaround="Leave the call of dropout out when it is not training.",
    variants={"reported": {}, "no_dropout": {"dropout": False}},
    min_torch="2.0",
    compiled=True,
)
def compile_update_through_eval_dropout(make: Make, *, dropout: bool = True) -> Step:
    """An input is updated in place through dropout, which returns that input when not training."""
    start = make.randn(2, 2)

    def double(x: torch.Tensor) -> torch.Tensor:
        y = F.dropout(x, 0.5, training=False) if dropout else x
        y += y
        return y

    run = make.compile(double)

    def step() -> dict[str, torch.Tensor]:
        x = start.clone()
        return {"y": run(x), "x": x}

    return step
