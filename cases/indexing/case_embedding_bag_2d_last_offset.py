from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/167974",
    family="indexing",
    symptom="y has the wrong shape",
    differs="The functional form is called.",
    workaround="Leave include_last_offset off for a 2-D input.",
    variants={"reported": {}, "flag_off": {"include_last_offset": False}},
)
def embedding_bag_2d_last_offset(make: Make, *, include_last_offset: bool = True) -> Step:
    """embedding_bag with include_last_offset and a 2-D input, which has one bag in each row."""
    weight, bags = make.randn(10, 3), make.randint(10, (2, 4))

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference:
            return {"y": weight[bags].sum(1)}
        y = F.embedding_bag(bags, weight, mode="sum", include_last_offset=include_last_offset)
        return {"y": y}

    return step
