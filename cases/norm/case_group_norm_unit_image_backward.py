from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/115940",
    family="norm",
    symptom="memory formats",
    differs="The batch is 256, not 2048.",
    workaround="Clone the input and the upstream gradient with torch.contiguous_format.",
    variants={"reported": {}, "contiguous": {"contiguous": True}},
)
def group_norm_unit_image_backward(
    make: Make, *, batch: int = 256, channels: int = 384, contiguous: bool = False
) -> Step:
    """group_norm backward on permuted 1x1 images, with a channels_last upstream gradient."""
    x = make.randn(1, batch, channels, 1).permute(1, 2, 0, 3).requires_grad_()
    upstream = make.randn(batch, channels, 1, 1).to(memory_format=torch.channels_last)
    if contiguous:
        x, upstream = (each.clone(memory_format=torch.contiguous_format) for each in (x, upstream))
    if make.is_reference:
        x, upstream = x.flatten(1), upstream.flatten(1)

    def step() -> dict[str, torch.Tensor]:
        grad = make.grads(F.group_norm(x, 3), {"x": x}, upstream)["grad_x"]
        return {"grad_x": grad.flatten(1)}

    return step
