from __future__ import annotations

import torch
from torch import nn

from torchrepro import Control, Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/166122",
    family="conv",
    symptom="step time far above",
    differs="It is measured against float32, not against torch 2.8. The volume's size is adapted.",
    workaround="Run the convolution in float32.",
    devices="cuda",
    reference="same-device",
    memory=6,
    reaches={"cuda-cudnn": "cudnn_convolution"},
    variants={"reported": Variant(control=Control("float32", 2.5)), "float32": {"autocast": None}},
)
def conv3d_autocast_slow(
    make: Make, *, size: int = 64, autocast: torch.dtype | None = torch.float16
) -> Step:
    """Training a Conv3d under float16 autocast, which one release steered round cuDNN."""
    conv = make.module(nn.Conv3d(32, 64, 3, padding=1))
    x = make.randn(1, 32, size, size, size, requires_grad=True)

    def step() -> dict[str, torch.Tensor]:
        with make.autocast(autocast):
            y = conv(x)
        return {"y": y, **make.grads(y, {"x": x, "weight": conv.weight})}

    return step
