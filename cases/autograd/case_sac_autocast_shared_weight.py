from __future__ import annotations

import functools

import torch
from torch.utils import checkpoint

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/193338",
    family="autograd",
    symptom="encountered during backward but not found in storage",
    differs="The shared module is one small linear layer, whose product is saved.",
    workaround="Pass cache_enabled=False to autocast.",
    min_torch="2.5",
    variants={"reported": {}, "one_checkpoint": {"checkpoints": 1}},
)
def sac_autocast_shared_weight(make: Make, *, checkpoints: int = 2) -> Step:
    """Two selective checkpoints within one autocast block use the same layer."""
    layer, x = make.module(torch.nn.Linear(8, 8)), make.randn(4, 8, requires_grad=True)
    saved = [torch.ops.aten.addmm.default]
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, saved)

    def block(h: torch.Tensor) -> torch.Tensor:
        if make.is_reference:
            return layer(h)
        return checkpoint.checkpoint(layer, h, use_reentrant=False, context_fn=contexts)

    def step() -> dict[str, torch.Tensor]:
        y = x
        with make.autocast():
            for _ in range(checkpoints):
                y = block(y)
        return {"y": y, **make.grads(y, {"x": x, "weight": layer.weight})}

    return step
