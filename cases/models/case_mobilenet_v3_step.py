from __future__ import annotations

import torch
from torch import nn
from torch.nn import functional as F

from torchrepro import Make, Step, Tolerance, Variant, case


def tolerances(limit: float) -> dict[str, Tolerance]:
    return {
        "grad_*.fc?.*": Tolerance(2 * limit, "one term for each image, a few of them huge"),
        "grad_*": Tolerance(limit, "rounding compounds through 34 batch norms"),
    }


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
        "tf32": Variant({"tf32": True}, devices="cuda", tolerance=tolerances(0.02)),
        "bfloat16": Variant({"autocast": torch.bfloat16}, tolerance=tolerances(0.15), heavy="cpu"),
    },
)
def mobilenet_v3_step(
    make: Make,
    *,
    batch: int = 8,
    size: int = 64,
    tf32: bool = False,
    autocast: torch.dtype | None = None,
) -> Step:
    """The logits and every gradient of one training step of MobileNetV3-small."""
    from torchvision.models import mobilenet_v3_small

    torch.backends.cudnn.allow_tf32 &= tf32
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
