from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/62594",
    family="norm",
    symptom="y off by",
    differs="The statistics and parameters are random.",
    workaround="Keep the norm's parameters in float32.",
    devices="cuda",
    reaches={"cuda": "native_batch_norm"},
    variants={
        "reported": {},
        "float32_parameters": Variant({"half_parameters": False}, reaches={}),
    },
)
def batch_norm_half_eval(
    make: Make, *, channels: int = 64, size: int = 50, half_parameters: bool = True
) -> Step:
    """batch_norm in eval with float16 parameters, on a float16 channels_last input."""
    x = make.randn(2, channels, size, size, dtype=torch.float16).to(
        memory_format=torch.channels_last
    )
    dtype = torch.float16 if half_parameters else torch.float32
    mean, variance, weight, bias = (
        make.tensor(torch.rand(channels) + 0.5, dtype) for _ in range(4)
    )

    def step() -> dict[str, torch.Tensor]:
        return {"y": F.batch_norm(x, mean, variance, weight, bias)}

    return step
