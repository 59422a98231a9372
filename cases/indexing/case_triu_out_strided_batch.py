from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    kind="found",
    family="indexing",
    symptom="y off by",
    workaround="Call triu without out=, and copy its result.",
    variants={"reported": {}, "contiguous": {"swapped": False}},
)
def triu_out_strided_batch(make: Make, *, swapped: bool = True) -> Step:
    """triu of a 4-D batch into an out= tensor whose two batch axes are swapped in memory."""
    x = make.randn(2, 3, 4, 4)

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference:
            return {"y": x.triu()}
        memory = x.new_zeros(6 * x.numel())  # The kernel writes past its output.
        y = memory.as_strided(x.shape, (16, 32, 4, 1) if swapped else x.stride())
        return {"y": torch.triu(x, out=y)}

    return step
