from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/190063",
    family="indexing",
    symptom="grad_weight off by",
    differs="The weights and the upstream gradient are random.",
    workaround="Use embedding with scale_grad_by_freq, and sum each bag yourself.",
    variants={"reported": {}, "no_repeats": {"rows": (1, 2, 3)}},
)
def embedding_bag_scale_by_frequency(make: Make, *, rows: tuple[int, ...] = (1, 1, 3)) -> Step:
    """embedding_bag scales gradients by frequency, and a lone index sorts after a repeated one."""
    weight, bag = make.randn(4, 3, requires_grad=True), make.tensor([rows])

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference:
            y = F.embedding(bag, weight, scale_grad_by_freq=True).sum(1)
        else:
            y = F.embedding_bag(bag, weight, mode="sum", scale_grad_by_freq=True)
        return {"y": y, **make.grads(y, {"weight": weight})}

    return step
