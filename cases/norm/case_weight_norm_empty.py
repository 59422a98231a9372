from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/140699",
    family="norm",
    symptom="SIGFPE",
    differs="The weight is float32, and has three columns.",
    workaround="Skip the normalisation of a weight that has no rows.",
    variants={"reported": {}, "one_row": {"empty": False}},
)
def weight_norm_empty(make: Make, *, empty: bool = True) -> Step:
    """The weight_norm kernel on a weight that has no rows."""
    rows = 0 if empty else 1
    v, g = make.randn(rows, 3), make.randn(rows, 1)

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference:
            return {"weight": g * v / v.norm(dim=1, keepdim=True)}
        return {"weight": torch._weight_norm(v, g, 0)}

    return step
