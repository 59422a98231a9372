from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/197461",
    family="pool",
    symptom=("illegal memory access", "grad_x off by"),
    differs="There are more and smaller planes, and the gradient of the last two is checked.",
    workaround="Split the batch.",
    devices="cuda",
    memory=14,
    variants={"reported": Variant(faults_gpu=True), "planes_2048": {"planes": 2048}},
)
def adaptive_max_pool_backward_2g(make: Make, *, planes: int = 2049, size: int = 1024) -> Step:
    """Backward of adaptive_max_pool2d, where a plane starts at element 2**31."""
    # No two values of a window are equal, so it has one maximum.
    values = torch.rand(2, 1, size // 8, size // 8, 64).argsort().unflatten(-1, (8, 8))
    last = make.tensor(values.transpose(3, 4).reshape(2, 1, size, size), torch.float16, True)
    x = last if make.is_reference else F.pad(last, (0, 0, 0, 0, 0, 0, planes - 2, 0))

    def step() -> dict[str, torch.Tensor]:
        return make.grads(F.adaptive_max_pool2d(x, size // 8)[-2:], {"x": last})

    return step
