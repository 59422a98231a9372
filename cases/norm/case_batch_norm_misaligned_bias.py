from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/195186",
    family="norm",
    symptom="misaligned address",
    differs="The values are random.",
    workaround="Clone the bias.",
    devices="cuda",
    reaches={"cuda-cudnn": "cudnn_batch_norm"},
    variants={"reported": Variant(faults_gpu=True), "aligned": {"offset": 4}},
)
def batch_norm_misaligned_bias(make: Make, *, channels: int = 32, offset: int = 1) -> Step:
    """Training batch_norm on float16 channels_last, with a bias one element into its storage."""
    x = make.randn(3, channels, 15, 15, dtype=torch.float16).to(memory_format=torch.channels_last)
    weight, bias = make.randn(channels), make.randn(channels + offset)[offset:]

    def step() -> dict[str, torch.Tensor]:
        return {"y": F.batch_norm(x, None, None, weight, bias, training=True)}

    return step
