from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/vision",
    family="models",
    kind="model",
    needs="torchvision",
    memory=3,
    heavy="cpu",
    differs=(
        "Small images, ten classes and no stochastic depth. The layer scale is 0.1, so that the "
        "blocks count."
    ),
    reaches={"cuda-cudnn": "cudnn_convolution"},
    variants={"float32": {}, "bfloat16": {"autocast": torch.bfloat16}},
)
def convnext_step(
    make: Make, *, batch: int = 2, size: int = 64, autocast: torch.dtype | None = None
) -> Step:
    """The logits and every gradient of one training step of ConvNeXt-tiny."""
    from torchvision.models import convnext_tiny

    net = make.module(convnext_tiny(stochastic_depth_prob=0.0, layer_scale=0.1, num_classes=10))
    images, labels = make.randn(batch, 3, size, size), make.randint(10, (batch,))

    def step() -> dict[str, torch.Tensor]:
        with make.autocast(autocast):
            logits = net(images)
            return {"logits": logits, **make.grads(F.cross_entropy(logits, labels), net)}

    return step
