from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    kind="found",
    family="reduction",
    symptom=("y off by", "y has NaN"),
    workaround="Make the input contiguous.",
    variants={"reported": {}, "contiguous": {"expanded": False}},
)
def median_expanded(make: Make, *, expanded: bool = True) -> Step:
    """median along an expanded axis, whose stride of 0 the CPU kernel takes for 1."""
    column = make.randn(8)[:3, None]

    def step() -> dict[str, torch.Tensor]:
        x = column.expand(3, 5)
        return {"y": (x if expanded and not make.is_reference else x.contiguous()).median(1).values}

    return step
