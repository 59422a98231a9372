from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/34704",
    family="sampling",
    symptom="derivative for",
    differs="The shapes are adapted.",
    workaround="Write the sampling out with gather.",
    variants={"reported": {}, "first_order": {"second_order": False}},
)
def grid_sample_double_backward(make: Make, *, size: int = 5, second_order: bool = True) -> Step:
    """A gradient penalty on the grid of a bilinear grid_sample."""
    image = make.randn(1, 2, size, size, requires_grad=True)
    grid = (make.rand(1, 4, 4, 2) * 1.8 - 0.9).requires_grad_()

    def written_out() -> torch.Tensor:
        position = (grid[0, ..., None] + 1) * (size - 1) / 2
        shares = (1 - (position - torch.arange(size)).abs()).clamp(min=0)
        return torch.einsum("ncyx,ijx,ijy->ncij", image, shares[:, :, 0], shares[:, :, 1])

    def step() -> dict[str, torch.Tensor]:
        y = written_out() if make.is_reference else F.grid_sample(image, grid, align_corners=True)
        slope = make.grads(y, {"grid": grid}, create_graph=second_order)["grad_grid"]
        if not second_order:
            return {"slope": slope}
        return make.grads(slope.square().sum(), {"image": image, "grid": grid})

    return step
