from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/127605",
    family="conv",
    symptom="illegal memory access",
    differs="The upstream gradient is random.",
    workaround="Split the batch, or use a linear layer.",
    devices="cuda",
    reference="same-device",
    memory=12,
    reaches={"cuda-cudnn": "cudnn_convolution"},
    variants={"reported": Variant(faults_gpu=True), "batch_16384": {"batch": 16_384}},
)
def conv1d_pointwise_large_batch(make: Make, *, batch: int = 16_385, channels: int = 384) -> Step:
    """Backward of a pointwise Conv1d on 16,385 sequences of length 1."""
    conv = make.module(nn.Conv1d(channels, channels, 1))
    x = make.randn(batch, channels, 1, requires_grad=True)

    def step() -> dict[str, torch.Tensor]:
        y = conv(x)
        return {"y": y, **make.grads(y, {"x": x, "weight": conv.weight})}

    return step
