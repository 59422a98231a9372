from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    kind="found",
    family="linalg",
    symptom="memory off by",
    workaround="Call lu_unpack without out=, and copy its results.",
    variants={"reported": {}, "contiguous": {"stride": 1}},
)
def lu_unpack_out_sliced_batch(make: Make, *, stride: int = 2) -> Step:
    """lu_unpack of a 4-D batch, whose out= for U is every other entry of a larger batch."""
    factors = make.randn(2, 3, 4, 4)
    pivots = make.tensor(torch.arange(1, 5).repeat(2, 3, 1), torch.int32)

    def step() -> dict[str, torch.Tensor]:
        memory = factors.new_zeros(2 * stride, 3, 4, 4)
        if make.is_reference:
            memory[::stride] = factors.triu()
        else:
            out = (factors.new_empty(0), factors.new_empty(0), memory[::stride])
            torch.lu_unpack(factors, pivots, out=out)
        return {"memory": memory}

    return step
