from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    kind="found",
    family="indexing",
    symptom="y off by",
    workaround="Give each piece a contiguous out= tensor.",
    variants={"reported": {}, "contiguous": {"transposed": False}},
    min_torch="2.0",
)
def split_copy_out_transposed(make: Make, *, transposed: bool = True) -> Step:
    """split_with_sizes_copy on CUDA, into an out= tensor that is transposed."""
    x = make.randn(5, 3)

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference:
            return {"y": x[1:]}
        y = x.new_zeros(3, 4).t() if transposed else x.new_zeros(4, 3)
        torch.split_with_sizes_copy(x, [1, 4], out=[x.new_zeros(1, 3), y])
        return {"y": y}

    return step
