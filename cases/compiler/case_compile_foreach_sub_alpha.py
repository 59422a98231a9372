from __future__ import annotations

from collections.abc import Sequence

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/184415",
    family="compiler",
    symptom="updated off by",
    differs="The three results are stacked.",
    workaround="Use _foreach_add with the opposite alpha.",
    variants={"reported": {}, "foreach_add": {"subtract": False}},
    min_torch="2.0",
    compiled=True,
)
def compile_foreach_sub_alpha(make: Make, *, subtract: bool = True) -> Step:
    """_foreach_sub with an alpha, as in a hand-written optimizer's update."""
    weights, grads = ([make.randn(4) for _ in range(3)] for _ in range(2))

    def descend(weights: list[torch.Tensor], grads: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        if subtract:
            return torch._foreach_sub(weights, grads, alpha=2.0)
        return torch._foreach_add(weights, grads, alpha=-2.0)

    run = make.compile(descend)

    def step() -> dict[str, torch.Tensor]:
        return {"updated": torch.stack(list(run(weights, grads)))}

    return step
