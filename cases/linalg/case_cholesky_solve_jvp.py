from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/196694",
    family="linalg",
    symptom="tangent off by",
    differs="The factors are random, and the whole tangent is compared.",
    workaround="Expand the right-hand side to the batch first, or use reverse mode.",
    min_torch="2.0",
    variants={"reported": {}, "batch_3": {"batch": 3}},
)
def cholesky_solve_jvp(make: Make, *, batch: int = 2, size: int = 2) -> Step:
    """Forward mode through cholesky_solve, with one n-by-n right-hand side for n factors."""
    noise, direction = (make.rand(batch, size, size, dtype=torch.float64).tril() for _ in range(2))
    factors = noise + make.tensor(torch.eye(size), torch.float64)
    target = make.randn(size, size, dtype=torch.float64)

    def solve(lower: torch.Tensor) -> torch.Tensor:
        if make.is_reference:
            return torch.linalg.inv(lower @ lower.mT) @ target
        return torch.cholesky_solve(target, lower)

    def step() -> dict[str, torch.Tensor]:
        return dict(zip(("y", "tangent"), torch.func.jvp(solve, (factors,), (direction,))))

    return step
