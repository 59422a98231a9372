from __future__ import annotations

import torch
from torch import nn

from torchrepro import Control, Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/166643",
    family="conv",
    symptom="peak memory far above",
    differs="The shapes are adapted, and the last plane is checked.",
    workaround="Run the convolution in float32.",
    devices="cuda",
    reference="same-device",
    memory=17,
    reaches={"cuda-cudnn": "cudnn_convolution"},
    variants={
        "reported": Variant(control=Control("float32", 2, "memory")),
        "float32": {"dtype": torch.float32},
    },
)
def conv3d_bf16_memory(
    make: Make, *, depth: int = 32, size: int = 256, dtype: torch.dtype = torch.bfloat16
) -> Step:
    """A bfloat16 Conv3d, which must not need far more memory than float32."""
    conv = make.module(nn.Conv3d(64, 64, 3, padding=1), dtype)
    x = make.randn(1, 64, depth, size, size, dtype=dtype, on_device=True)

    def step() -> dict[str, torch.Tensor]:
        return {"y": conv(x[:, :, -2:] if make.is_reference else x)[:, :, -1]}

    return step
