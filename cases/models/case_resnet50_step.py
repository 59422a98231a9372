from __future__ import annotations

import torch
from torch import nn
from torch.nn import functional as F

from torchrepro import Make, Step, Tolerance, Variant, case

TAILS = {"grad_layer4.*.conv?.weight": Tolerance(0.3, "sums over 16 positions have long tails")}


@case(
    source="https://github.com/pytorch/vision",
    family="models",
    kind="model",
    needs="torchvision",
    memory=3,
    heavy="cpu",
    differs=(
        "Small images and ten classes. Each residual branch starts at a tenth of its size, as "
        "rounding alone would otherwise scramble the gradients."
    ),
    reaches={"cuda-cudnn": "cudnn_convolution"},
    variants={"float32": {}, "bfloat16": Variant({"autocast": torch.bfloat16}, tolerance=TAILS)},
)
def resnet50_step(
    make: Make,
    *,
    batch: int = 4,
    size: int = 64,
    autocast: torch.dtype | None = None,
) -> Step:
    """The logits and every gradient of one training step of ResNet-50."""
    from torchvision.models import resnet50

    model = resnet50(num_classes=10)
    for name, weight in model.named_parameters():
        if name.endswith("bn3.weight"):
            nn.init.constant_(weight, 0.1)
    model = make.module(model)
    images, labels = make.randn(batch, 3, size, size), make.randint(10, (batch,))

    def step() -> dict[str, torch.Tensor]:
        with make.autocast(autocast):
            logits = model(images)
            loss = F.cross_entropy(logits, labels)
        return {"logits": logits, **make.grads(loss, model)}

    return step
