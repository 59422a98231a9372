from __future__ import annotations

import torch
from torch import nn

from torchrepro import Control, Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/170138",
    family="conv",
    symptom="step time far above",
    differs=(
        "It is measured against bfloat16, not against torch 2.7. The batch and length are adapted."
    ),
    workaround="Use bfloat16 autocast.",
    devices="cuda",
    reference="same-device",
    variants={
        "reported": Variant(control=Control("bfloat16")),
        "bfloat16": {"autocast": torch.bfloat16},
    },
)
def conv1d_depthwise_half_slow(
    make: Make, *, batch: int = 8, length: int = 1024, autocast: torch.dtype = torch.float16
) -> Step:
    """Training a depthwise Conv1d of kernel 31 under float16 autocast."""
    conv = make.module(nn.Conv1d(768, 768, 31, padding=15, groups=768))
    x = make.randn(batch, 768, length, requires_grad=True)

    def step() -> dict[str, torch.Tensor]:
        with make.autocast(autocast):
            y = conv(x)
        return {"y": y, **make.grads(y, {"x": x, "weight": conv.weight})}

    return step
