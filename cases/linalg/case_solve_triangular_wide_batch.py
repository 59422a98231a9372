from __future__ import annotations

import torch

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/pull/187717",
    family="linalg",
    symptom="x off by",
    differs="The matrices are well conditioned, and every 1,024th column is checked.",
    workaround="Solve for at most 524,280 columns at a time.",
    variants={"reported": Variant(heavy="cuda"), "columns_524280": {"columns": 524_280}},
)
def solve_triangular_wide_batch(make: Make, *, batch: int = 2, columns: int = 524_281) -> Step:
    """A batch of 2x2 triangular systems, each with more than 524,280 right-hand sides."""
    lower = make.tensor((torch.rand(batch, 2, 2) + 2).tril())
    sides = make.randn(batch, 2, columns)

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference:
            return {"x": torch.linalg.solve_triangular(lower, sides[..., ::1024], upper=False)}
        return {"x": torch.linalg.solve_triangular(lower, sides, upper=False)[..., ::1024]}

    return step
