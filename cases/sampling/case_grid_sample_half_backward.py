from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/pull/120543",
    family="sampling",
    symptom=("grad_image off by", "grad_grid off by"),
    differs="The pull request names the cause and has no program.",
    workaround="Sample in float32.",
    variants={"reported": {}, "float32": {"dtype": torch.float32}},
    devices="cuda",
)
def grid_sample_half_backward(make: Make, *, dtype: torch.dtype = torch.float16) -> Step:
    """Gradients of a float16 grid_sample, whose backward pass alone rounds each position."""
    image = make.randn(2, 8, 64, 64, dtype=dtype, requires_grad=True)
    grid = make.rand(2, 8, 8, 2, dtype=dtype, requires_grad=True)

    def step() -> dict[str, torch.Tensor]:
        y = F.grid_sample(image, grid, align_corners=False)
        return make.grads(y, {"image": image, "grid": grid})

    return step
