from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/193099",
    family="linalg",
    symptom=("illegal memory access", "grad_left off by", "grad_left has NaN"),
    differs=(
        "It is in float32, not float64. The last sample's last four points are random and are "
        "checked; the other samples are zeros."
    ),
    workaround="Split the batch.",
    devices="cuda",
    memory=10,
    variants={"reported": Variant(faults_gpu=True), "batch_256": {"batch": 256}},
)
def cdist_backward_past_2g(make: Make, *, batch: int = 257, points: int = 128) -> Step:
    """Backward of a batched cdist, whose buffer of differences passes 2**31 elements."""
    left = last = make.randn(1, 4, 256, requires_grad=True)
    right = make.randn(1, 256, 256)
    if not make.is_reference:
        left = F.pad(last, (0, 0, points - 4, 0, batch - 1, 0))
        right = F.pad(right, (0, 0, 0, 0, batch - 1, 0))

    def step() -> dict[str, torch.Tensor]:
        y = torch.cdist(left, right, p=1.5)[-1, -4:]
        return {"y": y, **make.grads(y, {"left": last})}

    return step
