from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/pull/192816",
    family="sampling",
    symptom=("y has the wrong shape", "returned an invalid gradient"),
    differs="One variant takes the gradient too, where autograd notices the shape.",
    workaround="Reshape an empty batch yourself.",
    variants={"reported": {}, "backward": {"learns": True}, "batch_1": {"empty": False}},
)
def pixel_unshuffle_empty(make: Make, *, empty: bool = True, learns: bool = False) -> Step:
    """pixel_unshuffle of a batch of no images, which comes back in the shape that it had."""
    x, rows = make.randn(1, 4, 4, 4, requires_grad=learns), 0 if empty else 1

    def step() -> dict[str, torch.Tensor]:
        y = F.pixel_unshuffle(x, 2)[:rows] if make.is_reference else F.pixel_unshuffle(x[:rows], 2)
        return {"y": y, **(make.grads(y, {"x": x}) if learns else {})}

    return step
