from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/77844",
    family="conv",
    symptom=("CUDNN_STATUS_INTERNAL_ERROR", "illegal memory access"),
    differs=(
        "The weight is frozen, and is an outer product so that float64 need not hold it. The "
        "report has benchmark mode on."
    ),
    workaround="Turn benchmark mode off, or use a linear layer.",
    devices="cuda",
    memory=36,
    faults_gpu=True,
    timeout=300,
    variants={
        "reported": {},
        "small": Variant({"inputs": 64, "outputs": 256}, memory=1, faults_gpu=False),
    },
)
def conv2d_huge_weight(make: Make, *, inputs: int = 16_384, outputs: int = 262_144) -> Step:
    """Forward and backward of a 1x1 convolution with 2**32 weights."""
    x = make.randn(4, inputs, 1, 1, requires_grad=True)
    column, row = make.randn(outputs, 1, 1, 1), make.randn(1, inputs, 1, 1)
    weights = [row, column] if make.is_reference else [column * row]

    def step() -> dict[str, torch.Tensor]:
        y = x
        for weight in weights:
            y = F.conv2d(y, weight)
        return {"y": y, **make.grads(y, {"x": x})}

    return step
