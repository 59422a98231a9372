from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/154341",
    family="pool",
    symptom="view size is not compatible",
    differs="Only the indices are transposed, and the sizes are the case's own.",
    workaround="Make the indices contiguous.",
    variants={"reported": {}, "contiguous": {"transposed": False}},
)
def max_unpool_transposed_indices(make: Make, *, transposed: bool = True) -> Step:
    """Backward of max_unpool2d with transposed indices, which its forward pass accepts."""
    x = make.randn(1, 1, 2, 2, requires_grad=True)
    indices = make.tensor([[[[0, 8], [3, 15]]]]).mT

    def step() -> dict[str, torch.Tensor]:
        is_odd = transposed and not make.is_reference
        y = F.max_unpool2d(x, indices if is_odd else indices.contiguous(), [2, 2])
        return {"y": y, **make.grads(y, {"x": x})}

    return step
