from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/198201",
    family="compiler",
    symptom="y off by",
    differs="The values are random.",
    workaround="Give the output's size, not scale factors.",
    variants={"reported": {}, "by_size": {"by_scale": False}},
    min_torch="2.0",
    compiled=True,
)
def compile_nearest_unchanged_size(make: Make, *, by_scale: bool = True) -> Step:
    """Nearest interpolation by a factor too small to change the height."""
    image = make.randn(1, 1, 3, 4)

    def resize(image: torch.Tensor) -> torch.Tensor:
        if by_scale:
            return F.interpolate(image, scale_factor=(1.3, 1.5), mode="nearest")
        return F.interpolate(image, size=(3, 6), mode="nearest")

    run = make.compile(resize)

    def step() -> dict[str, torch.Tensor]:
        return {"y": run(image)}

    return step
