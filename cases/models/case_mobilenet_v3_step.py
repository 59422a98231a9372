from __future__ import annotations

import torch
from torch import nn
from torch.nn import functional as F

from torchrepro import Make, Step, Tolerance, Variant, case

TAILS = {"grad_*.fc?.weight": Tolerance(0.25, "sums over 8 images have very long tails")}


@case(
    source="https://github.com/pytorch/vision",
    family="models",
    kind="model",
    needs="torchvision",
    differs=(
        "Small images, ten classes and no dropout. Each residual branch starts at an eighth of its "
        "size, as rounding alone would otherwise scramble the gradients."
    ),
    reaches={"cuda-cudnn": "cudnn_convolution"},
    variants={
        "float32": {},
        "bfloat16": Variant({"autocast": torch.bfloat16}, tolerance=TAILS, heavy="cpu"),
    },
)
def mobilenet_v3_step(
    make: Make,
    *,
    batch: int = 8,
    size: int = 64,
    autocast: torch.dtype | None = None,
) -> Step:
    """The logits and every gradient of one training step of MobileNetV3-small."""
    from torchvision.models import mobilenet_v3_small

    model = make.module(mobilenet_v3_small(dropout=0.0, num_classes=10))
    for block in model.features:
        if getattr(block, "use_res_connect", False):
            nn.init.constant_(block.block[-1][1].weight, 0.125)
    labels, photos = make.randint(10, (batch,)), make.randn(batch, 3, size, size)

    def step() -> dict[str, torch.Tensor]:
        with make.autocast(autocast):
            logits = model(photos)
            loss = F.cross_entropy(logits, labels)
        return {"logits": logits, **make.grads(loss, model)}

    return step
