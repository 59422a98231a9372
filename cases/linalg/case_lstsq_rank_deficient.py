from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/180157",
    family="linalg",
    kind="limit",
    symptom=("x off by", "x has NaN", "x has the wrong Inf"),
    differs="The right values come from float64, not from NumPy.",
    workaround="Multiply by torch.linalg.pinv, or solve on the CPU.",
    variants={"reported": {}, "full_rank": {"corner": -9.0}},
)
def lstsq_rank_deficient(make: Make, *, corner: float = 9.0) -> Step:
    """lstsq with a 3x3 matrix of rank 2. The only driver on CUDA assumes full rank."""
    matrix = make.tensor([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0], [7.0, 8.0, corner]])

    def step() -> dict[str, torch.Tensor]:
        return {"x": torch.linalg.lstsq(matrix, matrix).solution}

    return step
