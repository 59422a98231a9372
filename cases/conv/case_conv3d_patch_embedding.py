from __future__ import annotations

import torch
from torch import nn
from torch.nn import functional as F

from torchrepro import Control, Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/174051",
    family="conv",
    symptom="step time far above",
    differs=(
        "One layer on 32 patches stands for the report's model, and is measured against its "
        "linear form."
    ),
    workaround="Use a linear layer on the flattened patches.",
    devices="cuda",
    reaches={"cuda-cudnn": "cudnn_convolution"},
    variants={
        "reported": Variant(control=Control("linear", 200)),
        "linear": Variant({"linear": True}, reaches={}),
    },
)
def conv3d_patch_embedding(
    make: Make, *, patches: int = 32, width: int = 1152, linear: bool = False
) -> Step:
    """A bfloat16 Conv3d whose stride is its kernel, over many tiny patches."""
    conv = make.module(nn.Conv3d(3, width, (2, 16, 16), (2, 16, 16)), torch.bfloat16)
    x = make.randn(patches, 3, 2, 16, 16, dtype=torch.bfloat16)

    def step() -> dict[str, torch.Tensor]:
        if linear or make.is_reference:
            return {"y": F.linear(x.flatten(1), conv.weight.flatten(1), conv.bias)}
        return {"y": conv(x).flatten(1)}

    return step
