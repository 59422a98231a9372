from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/80204",
    family="pool",
    symptom="grad_x off by",
    differs=(
        "The indices come from a pooling whose windows overlap, so that a repeated index has one "
        "value, and the forward pass has one right answer."
    ),
    workaround="Pool with windows that do not overlap.",
    variants={"reported": {}, "no_overlap": {"stride": 3}},
)
def max_unpool_overlap_gradient(make: Make, *, stride: int = 1) -> Step:
    """Backward of max_unpool1d with repeated indices, each of which gets the whole gradient."""
    x = make.randn(2, 3, 12, requires_grad=True)

    def step() -> dict[str, torch.Tensor]:
        peaks, indices = F.max_pool1d(x, 3, stride, return_indices=True)
        if make.is_reference:
            y = x * torch.zeros_like(x).scatter(2, indices, 1.0)
        else:
            y = F.max_unpool1d(peaks, indices, [3], [stride])
        return {"y": y, **make.grads(y, {"x": x})}

    return step
