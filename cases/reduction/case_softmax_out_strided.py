from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/75923",
    family="reduction",
    symptom="y off by",
    differs="The output starts as zeros, and the columns between its own are checked too.",
    workaround="Call softmax without out=, and copy its result.",
    variants={"reported": {}, "contiguous": {"stride": 1}},
)
def softmax_out_strided(make: Make, *, stride: int = 2) -> Step:
    """The softmax kernel writes to an out= tensor that is every second column of a wider one."""
    x = make.randn(2, 3)

    def step() -> dict[str, torch.Tensor]:
        y = x.new_zeros(2, 3 * stride)
        if make.is_reference:
            y[:, ::stride] = x.exp() / x.exp().sum(0)
        else:
            torch.ops.aten._softmax.out(x, 0, False, out=y[:, ::stride])
        return {"y": y}

    return step
