from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    kind="found",
    family="reduction",
    symptom="memory off by",
    workaround="Call mode without out=, and copy its results.",
    variants={"reported": {}, "contiguous": {"stride": 1}},
)
def mode_out_sliced(make: Make, *, stride: int = 2) -> Step:
    """mode into an out= tensor that is every other column of a larger one."""
    x = make.randn(4, 6, 3)[..., [0, 1, 0, 2, 0]]

    def step() -> dict[str, torch.Tensor]:
        memory = x.new_zeros(4, 6 * stride)
        if make.is_reference:
            memory[:, ::stride] = x[..., 0]
        else:
            torch.mode(x, -1, out=(memory[:, ::stride], x.new_empty(4, 6, dtype=torch.int64)))
        return {"memory": memory}

    return step
