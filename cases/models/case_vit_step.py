from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/vision",
    family="models",
    kind="model",
    needs="torchvision",
    differs=(
        "Four layers of width 192, small images and ten classes. The head is random: "
        "torchvision's zeros would stop every gradient."
    ),
    reaches={"cuda": "attention"},
    variants={"float32": {}, "bfloat16": {"autocast": torch.bfloat16}},
)
def vit_step(
    make: Make,
    *,
    batch: int = 2,
    size: int = 64,
    layers: int = 4,
    autocast: torch.dtype | None = None,
) -> Step:
    """The logits and every gradient of one training step of a vision transformer."""
    from torchvision.models import VisionTransformer

    vit = VisionTransformer(size, 16, layers, 3, hidden_dim=192, mlp_dim=768, num_classes=10)
    vit.heads.head.reset_parameters()
    vit = make.module(vit)
    images, labels = make.randn(batch, 3, size, size), make.randint(10, (batch,))

    def step() -> dict[str, torch.Tensor]:
        with make.autocast(autocast):
            logits = vit(images)
            loss = F.cross_entropy(logits, labels)
        return {"logits": logits, **make.grads(loss, vit)}

    return step
