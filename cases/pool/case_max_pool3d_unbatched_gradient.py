from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    kind="found",
    family="pool",
    symptom="Unsupported memory format",
    workaround="Add a batch axis.",
    variants={"reported": {}, "contiguous": {"permuted": False}},
)
def max_pool3d_unbatched_gradient(make: Make, *, permuted: bool = True) -> Step:
    """Backward of max_pool3d with no batch axis, whose gradient looks like channels_last images."""
    x = make.randn(2, 6, 6, 6, requires_grad=True)

    def step() -> dict[str, torch.Tensor]:
        y = F.max_pool3d(x, 2)
        upstream = make.cotangent(y)
        if permuted and not make.is_reference:
            upstream = upstream.contiguous(memory_format=torch.channels_last)
        return {"y": y, **make.grads(y, {"x": x}, upstream)}

    return step
