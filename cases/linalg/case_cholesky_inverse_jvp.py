from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/196682",
    family="linalg",
    symptom="tangent off by",
    differs="The factor is a random 3x3 one, and the whole tangent is compared.",
    workaround="Use reverse mode, or torch.linalg.inv(L @ L.mT).",
    min_torch="2.0",
    variants={"reported": {}, "diagonal": {"bands": 0}},
)
def cholesky_inverse_jvp(make: Make, *, size: int = 3, bands: int = 2) -> Step:
    """The forward-mode derivative of cholesky_inverse, for a factor that is not diagonal."""
    noise, direction = (
        make.randn(size, size, dtype=torch.float64).tril().triu(-bands) for _ in range(2)
    )
    factor = noise.tril(-1) + torch.diag(noise.diagonal().abs() + 1)

    def invert(lower: torch.Tensor) -> torch.Tensor:
        if make.is_reference:
            return torch.linalg.inv(lower @ lower.T)
        return torch.cholesky_inverse(lower)

    def step() -> dict[str, torch.Tensor]:
        return dict(zip(("inverse", "tangent"), torch.func.jvp(invert, (factor,), (direction,))))

    return step
