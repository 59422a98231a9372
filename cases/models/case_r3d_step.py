from __future__ import annotations

import torch
from torch import nn
from torch.nn import functional as F

from torchrepro import Make, Step, Tolerance, Variant, case

TAILS = {"grad_layer4.*.0.weight": Tolerance(0.4, "sums over 8 positions have very long tails")}


@case(
    source="https://github.com/pytorch/vision",
    family="models",
    kind="model",
    needs="torchvision",
    memory=3,
    heavy="cpu",
    differs=(
        "Small, short clips and ten classes. Each residual branch starts at an eighth of its "
        "size, as rounding alone would otherwise scramble the gradients."
    ),
    reaches={"cuda-cudnn": "cudnn_convolution"},
    variants={"float32": {}, "bfloat16": Variant({"autocast": torch.bfloat16}, tolerance=TAILS)},
)
def r3d_step(
    make: Make,
    *,
    batch: int = 2,
    frames: int = 4,
    size: int = 32,
    autocast: torch.dtype | None = None,
) -> Step:
    """The logits and every gradient of one training step of R3D-18."""
    from torchvision.models.video import r3d_18

    model = make.module(r3d_18(num_classes=10))
    for name, weight in model.named_parameters():
        if name.endswith("conv2.1.weight"):
            nn.init.constant_(weight, 0.125)
    clips, actions = make.randn(batch, 3, frames, size, size), make.randint(10, (batch,))

    def step() -> dict[str, torch.Tensor]:
        with make.autocast(autocast):
            logits = model(clips)
            loss = F.cross_entropy(logits, actions)
        return {"logits": logits, **make.grads(loss, model)}

    return step
