from __future__ import annotations

import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from torchrepro import Make, Step, case


@case(
    source="https://github.com/Tencent/YOLO-Master/issues/262",
    family="autograd",
    symptom="running_mean off by",
    differs="The block is a batch norm and an activation, and it runs for one batch.",
    workaround="Keep batch norms outside the checkpoint, or restore their buffers after backward.",
    variants={"reported": {}, "no_checkpoint": {"checkpointed": False}},
)
def checkpoint_batch_norm_twice(make: Make, *, checkpointed: bool = True) -> Step:
    """A checkpoint recomputes a batch norm, which then updates its running statistics again."""
    x = make.rand(4, 8, 6, 6, requires_grad=True)

    def step() -> dict[str, torch.Tensor]:
        mean, variance = x.new_zeros(8), x.new_ones(8)

        def block(h: torch.Tensor) -> torch.Tensor:
            return F.silu(F.batch_norm(h, mean, variance, training=True))

        is_recomputed = checkpointed and not make.is_reference
        y = checkpoint(block, x, use_reentrant=False) if is_recomputed else block(x)
        return {**make.grads(y, {"x": x}), "running_mean": mean, "running_var": variance}

    return step
