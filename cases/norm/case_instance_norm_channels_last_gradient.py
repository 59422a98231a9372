from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    kind="found",
    family="norm",
    symptom="grad_x off by",
    workaround="Make the gradient contiguous, with a hook on the output.",
    variants={"reported": {}, "contiguous": {"channels_last": False}, "batch_2": {"batch": 2}},
)
def instance_norm_channels_last_gradient(
    make: Make, *, batch: int = 1, channels_last: bool = True
) -> Step:
    """Backward of instance_norm on a batch of one, with a channels_last upstream gradient."""
    x = make.randn(batch, 3, 4, 5, requires_grad=True)

    def step() -> dict[str, torch.Tensor]:
        y = F.instance_norm(x)
        upstream = make.cotangent(y)
        if channels_last and not make.is_reference:
            upstream = upstream.contiguous(memory_format=torch.channels_last)
        return {"y": y, **make.grads(y, {"x": x}, upstream)}

    return step
