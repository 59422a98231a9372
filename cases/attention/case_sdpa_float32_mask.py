from __future__ import annotations

import math

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/pull/191612",
    family="attention",
    symptom=("has NaN", "y off by"),
    differs="Attention is called directly. A backend that refuses the mask is given it in 16 bits.",
    workaround="Cast the mask to the query's type.",
    min_torch="2.5",
    attention="cudnn",
    reaches={"cuda-cudnn": "cudnn_attention"},
    variants={"reported": {}, "float16_mask": {"half_mask": True}},
)
def sdpa_float32_mask(make: Make, *, length: int = 32, half_mask: bool = False) -> Step:
    """float16 attention with a float32 causal mask, whose bytes cuDNN reads as float16."""
    q, k, v = (
        make.randn(2, 4, length, 16, dtype=torch.float16, requires_grad=True) for _ in range(3)
    )
    mask = make.tensor(torch.full((length, length), -math.inf).triu(1))
    if half_mask:
        mask = mask.to(q.dtype)

    def step() -> dict[str, torch.Tensor]:
        try:
            y = F.scaled_dot_product_attention(q, k, v, mask)
        except RuntimeError as refusal:
            if "dtype" not in str(refusal):
                raise
            make.note("this backend refuses a float32 mask, so it was cast")
            y = F.scaled_dot_product_attention(q, k, v, mask.to(q.dtype))
        return {"y": y, **make.grads(y, {"q": q, "k": k, "v": v})}

    return step
