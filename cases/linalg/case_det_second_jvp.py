from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/192540",
    family="linalg",
    symptom="hessian off by",
    differs="Only det is tried, not slogdet or solve.",
    workaround="Take the inner derivative in reverse mode.",
    min_torch="2.0",
    variants={"reported": {}, "reverse_inside": {"inner": "jacrev"}},
)
def det_second_jvp(make: Make, *, inner: str = "jacfwd") -> Step:
    """The Hessian of a determinant, with the inner derivative taken in forward mode."""
    matrix = make.tensor([[1.3, 0.4], [-0.7, 0.9]], torch.float64)

    def det(m: torch.Tensor) -> torch.Tensor:
        return m[0, 0] * m[1, 1] - m[0, 1] * m[1, 0] if make.is_reference else torch.linalg.det(m)

    def step() -> dict[str, torch.Tensor]:
        return {"hessian": torch.func.jacfwd(getattr(torch.func, inner)(det))(matrix)}

    return step
