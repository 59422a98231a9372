from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/197888",
    family="pool",
    symptom="grad_x off by",
    differs=(
        "The backward operator is called as torch.compile calls it, so that no compiler is needed."
    ),
    workaround="Keep the input contiguous under torch.compile.",
    variants={"reported": {}, "contiguous": {"contiguous": True}},
)
def adaptive_max_pool3d_strided_indices(
    make: Make, *, channels: int = 4, contiguous: bool = False
) -> Step:
    """Backward of adaptive_max_pool3d, given its indices in the channels_last_3d layout."""
    x = make.randn(1, channels, 4, 6, 10)
    y, indices = F.adaptive_max_pool3d_with_indices(x, (2, 3, 5))
    if not (contiguous or make.is_reference):
        indices = indices.contiguous(memory_format=torch.channels_last_3d)

    def step() -> dict[str, torch.Tensor]:
        return {
            "grad_x": torch.ops.aten.adaptive_max_pool3d_backward(make.cotangent(y), x, indices)
        }

    return step
