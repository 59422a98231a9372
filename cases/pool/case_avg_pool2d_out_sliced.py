from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    kind="found",
    family="pool",
    symptom="memory off by",
    workaround="Call avg_pool2d without out=, and copy its result.",
    variants={"reported": {}, "contiguous": {"stride": 1}},
)
def avg_pool2d_out_sliced(make: Make, *, stride: int = 2) -> Step:
    """avg_pool2d into an out= tensor that is every other column of a larger one."""
    x = make.randn(2, 3, 8, 8)
    pool: Any = F.avg_pool2d

    def step() -> dict[str, torch.Tensor]:
        memory = x.new_zeros(2, 3, 4, 4 * stride)
        if make.is_reference:
            memory[..., ::stride] = pool(x, 2)
        else:
            pool(x, 2, out=memory[..., ::stride])
        return {"memory": memory}

    return step
