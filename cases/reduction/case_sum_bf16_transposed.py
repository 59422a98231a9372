from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/83149",
    family="reduction",
    symptom="total off by",
    differs="The sizes and values are the report's own.",
    workaround="Pass dtype=torch.float32 to sum.",
    variants={"reported": {}, "batch_6": {"batch": 6}},
)
def sum_bf16_transposed(make: Make, *, batch: int = 10) -> Step:
    """A bfloat16 sum past 256, over three axes of a tensor whose last two axes are swapped."""
    ones = make.tensor(torch.ones(batch, 13, 3, 3), torch.bfloat16)

    def step() -> dict[str, torch.Tensor]:
        return {"total": ones.transpose(2, 3).sum((0, 1, 2))}

    return step
