from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/186799",
    family="compiler",
    symptom="grad_x off by",
    differs="There are 64 rows, not 2, so that no seed hides the fault.",
    workaround="Use min(dim).values, whose backward keeps the indices.",
    variants={"reported": {}, "min_values": {"amin": False}},
    min_torch="2.0",
    compiled=True,
)
def compile_atan2_amin_grad(make: Make, *, rows: int = 64, amin: bool = True) -> Step:
    """The gradient of amin over atan2, where the backward looks for the minimum by equality."""
    x, y = make.randn(rows, 3, requires_grad=True), make.randn(rows, 3)

    def least_angle(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        angles = torch.atan2(x, y)
        return angles.amin(-1) if amin else angles.min(-1).values

    run = make.compile(least_angle)

    def step() -> dict[str, torch.Tensor]:
        angle = run(x, y)
        return {"angle": angle, **make.grads(angle, {"x": x}, cotangent=torch.ones_like(angle))}

    return step
