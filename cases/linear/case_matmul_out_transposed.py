from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    kind="found",
    family="linear",
    symptom="must match the size of tensor b",
    workaround="Call matmul without out=, and copy its result.",
    variants={"reported": {}, "contiguous": {"transposed": False}},
)
def matmul_out_transposed(make: Make, *, transposed: bool = True) -> Step:
    """matmul of a batch by one matrix, into an out= tensor whose last two axes are swapped."""
    x, weight = make.randn(2, 3, 4), make.randn(4, 5)

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference:
            return {"y": x @ weight}
        y = x.new_zeros(2, 5, 3).mT if transposed else x.new_zeros(2, 3, 5)
        return {"y": torch.matmul(x, weight, out=y)}

    return step
