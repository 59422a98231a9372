from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/83863",
    family="linear",
    symptom="y off by",
    differs="The outer sizes are 64, not 1024.",
    workaround="Multiply in float32.",
    variants={"reported": {}, "terms_256": {"terms": 256}},
)
def bf16_matmul_sum(make: Make, *, rows: int = 64, terms: int = 1024) -> Step:
    """A bfloat16 product of matrices of ones, whose sums stall at 256 if kept in bfloat16."""
    left = make.tensor(torch.ones(rows, terms), torch.bfloat16)
    right = make.tensor(torch.ones(terms, rows), torch.bfloat16)

    def step() -> dict[str, torch.Tensor]:
        return {"y": left @ right}

    return step
