from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/175084",
    family="loss",
    symptom="grad_input must be contiguous",
    differs="The targets take all four classes.",
    workaround="Make the log-probabilities contiguous.",
    variants={"reported": {}, "contiguous": {"permuted": False}},
)
def nll_loss_permuted_backward(make: Make, *, permuted: bool = True) -> Step:
    """Backward of nll_loss over an image whose classes were moved from its last axis."""
    x, target = make.randn(1, 2, 3, 4, requires_grad=True), make.randint(4, (1, 2, 3))

    def step() -> dict[str, torch.Tensor]:
        scores, is_odd = x.movedim(-1, 1), permuted and not make.is_reference
        loss = F.nll_loss(scores if is_odd else scores.contiguous(), target)
        return {"loss": loss, **make.grads(loss, {"x": x})}

    return step
