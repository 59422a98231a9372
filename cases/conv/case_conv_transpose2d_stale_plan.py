from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    kind="found",
    family="conv",
    symptom="grad_second off by",
    workaround="Give the layer's input one memory format in every call.",
    devices="cuda",
    reaches={"cuda-cudnn": "cudnn_convolution_transpose"},
    fresh=True,
    variants={"reported": {}, "kernel_4": {"kernel": 4}, "two_channels": {"channels": 2}},
)
def conv_transpose2d_stale_plan(make: Make, *, channels: int = 1, kernel: int = 1) -> Step:
    """conv_transpose2d to one channel, on a contiguous input and then on a channels_last one."""
    x = make.randn(4, 8, 6, 6)
    weight = make.randn(8, channels, kernel, kernel, requires_grad=True)
    inputs = {"first": x, "second": x.contiguous(memory_format=torch.channels_last)}

    def step() -> dict[str, torch.Tensor]:
        found = {}
        for name, each in inputs.items():
            found.update(make.grads(F.conv_transpose2d(each, weight, stride=2), {name: weight}))
        return found

    return step
