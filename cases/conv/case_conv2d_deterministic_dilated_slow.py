from __future__ import annotations

import torch
from torch import nn

from torchrepro import Control, Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/28777",
    family="conv",
    symptom="step time far above",
    differs="The case sets the deterministic flag itself, in every mode.",
    workaround="Turn cudnn.deterministic off for the layer.",
    devices="cuda",
    reference="same-device",
    memory=2,
    reaches={"cuda-cudnn": "cudnn_convolution"},
    variants={
        "reported": Variant(control=Control("flag_off", 8)),
        "flag_off": {"deterministic": False},
    },
)
def conv2d_deterministic_dilated_slow(
    make: Make, *, batch: int = 32, channels: int = 512, deterministic: bool = True
) -> Step:
    """Training a dilated convolution with cudnn.deterministic on."""
    torch.backends.cudnn.deterministic = deterministic
    conv = make.module(nn.Conv2d(channels, 64, 3, padding=2, dilation=2, bias=False))
    x = make.randn(batch, channels, 32, 32, requires_grad=True)

    def step() -> dict[str, torch.Tensor]:
        y = conv(x)
        return {"y": y, **make.grads(y, {"x": x, "weight": conv.weight})}

    return step
