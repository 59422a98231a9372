from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    kind="found",
    family="conv",
    symptom="y off by",
    workaround="Make the weight contiguous.",
    variants={"reported": {}, "one_group": {"groups": 1}, "width_2": {"width": 2}},
)
def conv_transpose2d_unsqueezed_weight(make: Make, *, groups: int = 2, width: int = 1) -> Step:
    """A grouped conv_transpose2d of a channels_last input, whose weight is a transposed 1-D filter
    that was unsqueezed to a width of 1."""
    x = make.randn(2, 4, 8, 4).contiguous(memory_format=torch.channels_last)
    weight = make.randn(4, 3, 2).mT.unsqueeze(-1)
    if width > 1:
        weight = weight.repeat(1, 1, 1, width).contiguous(memory_format=torch.channels_last)
    if make.is_reference:
        x, weight = x.contiguous(), weight.contiguous()

    def step() -> dict[str, torch.Tensor]:
        return {"y": F.conv_transpose2d(x, weight, groups=groups)}

    return step
