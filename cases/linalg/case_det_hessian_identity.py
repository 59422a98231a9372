from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/192521",
    family="linalg",
    symptom="hessian has NaN",
    differs="Only torch.func.hessian is tried, at the exact tie.",
    workaround="Use torch.autograd.functional.hessian.",
    min_torch="2.0",
    variants={"reported": {}, "distinct_values": {"spread": 1.0}},
)
def det_hessian_identity(make: Make, *, spread: float = 0.0) -> Step:
    """torch.func.hessian of the determinant at the identity, whose singular values are equal."""
    matrix = make.tensor(torch.diag(1 + spread * torch.arange(3.0)), torch.float64)

    def det(m: torch.Tensor) -> torch.Tensor:
        if make.is_reference:
            return (m[0] * (m[1].roll(-1) * m[2].roll(1) - m[1].roll(1) * m[2].roll(-1))).sum()
        return torch.linalg.det(m)

    def step() -> dict[str, torch.Tensor]:
        return {"hessian": torch.func.hessian(det)(matrix)}

    return step
