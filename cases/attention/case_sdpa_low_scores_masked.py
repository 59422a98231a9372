from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, Tolerance, case


@case(
    source="https://github.com/pytorch/pytorch/issues/196678",
    family="attention",
    symptom="grad_q has NaN",
    differs="The scores are lowered by queries near 4 and keys near -4.",
    workaround="Pad the length to a multiple of 128, or use the efficient backend.",
    min_torch="2.5",
    attention="cudnn",
    reaches={"cuda-cudnn": "cudnn_attention"},
    tolerance={"grad_q": Tolerance(0.15, "the keys' common offset cancels and magnifies rounding")},
    variants={"reported": {}, "length_256": {"length": 256}},
)
def sdpa_low_scores_masked(make: Make, *, length: int = 192) -> Step:
    """Backward of masked bfloat16 attention with scores near -128, at a length of 64 modulo 128."""
    q, k, v = (
        make.tensor(torch.randn(1, 2, length, 64) / 2 + mean, torch.bfloat16, requires_grad=True)
        for mean in (4, -4, 0)
    )
    mask = make.tensor(torch.ones(length, length).tril(), torch.bool)

    def step() -> dict[str, torch.Tensor]:
        y = F.scaled_dot_product_attention(q, k, v, mask)
        return {"y": y, **make.grads(y, {"q": q, "k": k, "v": v})}

    return step
