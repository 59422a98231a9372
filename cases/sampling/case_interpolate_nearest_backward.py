from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/121390",
    family="sampling",
    symptom="grad_x off by",
    differs="The report is about the forward rule; this checks that backward follows the same one.",
    workaround="Pass size in place of scale_factor.",
    reference="same-device",  # The CPU and CUDA have different forward rules at these sizes.
    variants={"reported": {}, "by_size": {"by_size": True}},
)
def interpolate_nearest_backward(
    make: Make, *, height: int = 4, width: int = 2, by_size: bool = False
) -> Step:
    """Backward of nearest interpolation by the fractional factors 2.05 and 3.15."""
    x = make.randn(1, 1, height, width, requires_grad=True)
    sources = make.tensor(torch.arange(height * width), torch.float32).view_as(x)

    def enlarge(image: torch.Tensor) -> torch.Tensor:
        if by_size:
            return F.interpolate(image, (int(height * 2.05), int(width * 3.15)), mode="nearest")
        return F.interpolate(image, scale_factor=(2.05, 3.15), mode="nearest")

    def step() -> dict[str, torch.Tensor]:
        y = x.flatten()[enlarge(sources).long()] if make.is_reference else enlarge(x)
        return {"y": y, **make.grads(y, {"x": x})}

    return step
