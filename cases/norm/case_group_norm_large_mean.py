from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, Tolerance, case


@case(
    source="https://github.com/pytorch/pytorch/issues/40302",
    family="norm",
    symptom=("y off by", "y has NaN"),
    differs="The channels_last layout is not the report's; contiguous inputs have been fixed.",
    workaround="Make the input contiguous, or subtract its mean first.",
    tolerance={
        "y": Tolerance(5e-3, "float32 holds a mean of 100 to a thousandth of this deviation")
    },
    variants={"reported": {}, "contiguous": {"channels_last": False}},
)
def group_norm_large_mean(make: Make, *, size: int = 32, channels_last: bool = True) -> Step:
    """group_norm on a channels_last input with mean 100 and deviation 0.01."""
    x = make.tensor(100 + torch.randn(2, 8, size, size) / 100)
    if channels_last and not make.is_reference:
        x = x.contiguous(memory_format=torch.channels_last)

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference:
            groups = x.view(2, 2, -1)
            centred = groups - groups.mean(2, keepdim=True)
            return {"y": (centred / (centred.square().mean(2, True) + 1e-5).sqrt()).view_as(x)}
        return {"y": F.group_norm(x, 2)}

    return step
