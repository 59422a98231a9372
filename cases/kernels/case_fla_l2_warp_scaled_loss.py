from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/fla-org/flash-linear-attention/pull/963",
    family="kernels",
    symptom="grad_logits off by",
    differs="The penalty's factor is 1, and the loss is divided as for four micro-batches.",
    workaround="Scale the penalty's factor as the loss is scaled.",
    variants={"reported": {}, "unscaled": {"batches": 1}},
    needs="fla",
)
def fla_l2_warp_scaled_loss(make: Make, *, batches: int = 4) -> Step:
    """The loss that fla's l2_warp returns is scaled, as in gradient accumulation."""
    from fla.modules.l2warp import l2_warp

    logits = make.randn(2, 8, 32, requires_grad=True)

    def step() -> dict[str, torch.Tensor]:
        loss = logits.logsumexp(-1).mean()
        if make.is_reference:
            loss = loss + logits.amax(-1).square().mean() / 2
        else:
            loss = l2_warp(loss, logits, 1.0)
        return make.grads(loss / batches, {"logits": logits}, torch.ones_like(loss))

    return step
