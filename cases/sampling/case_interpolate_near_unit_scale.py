from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/65200",
    family="sampling",
    symptom="grad_x off by",
    differs=(
        "The report compares two devices; here backward is checked against the same device's "
        "forward."
    ),
    workaround="Pass size, or recompute_scale_factor=True.",
    reference=None,
    variants={"reported": {}, "recomputed_scale": {"recompute": True}},
)
def interpolate_near_unit_scale(
    make: Make, *, height: int = 4, width: int = 7, recompute: bool = False
) -> Step:
    """Bilinear interpolation by a factor so near 1 that the size stays the same."""
    x = make.randn(1, 1, height, width, requires_grad=True)
    one_hot = make.tensor(torch.eye(height * width)).view(-1, 1, height, width)

    def resize(image: torch.Tensor) -> torch.Tensor:
        return F.interpolate(
            image,
            scale_factor=1.024,
            mode="bilinear",
            align_corners=False,
            recompute_scale_factor=recompute,
        )

    def step() -> dict[str, torch.Tensor]:
        y = resize(x)
        grads = make.grads(y, {"x": x})
        implied = (resize(one_hot) * make.cotangent(y)).sum((1, 2, 3)).view_as(x)
        assert torch.allclose(grads["grad_x"], implied, atol=1e-4), (
            "grad_x off by more than rounding"
        )
        return grads

    return step
