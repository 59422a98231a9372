from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/150054",
    family="attention",
    symptom="illegal memory access",
    differs="The mask is causal, and the loss reads the last 64 rows alone.",
    workaround="Split the queries, or pass is_causal=True in place of a mask.",
    devices="cuda",
    memory=18,
    faults_gpu=True,
    min_torch="2.1",
    attention="efficient",
    reaches={"cuda": "efficient_attention"},
    variants={
        "reported": {},
        "small": Variant({"heads": 2, "length": 199}, memory=1, faults_gpu=False),
    },
)
def sdpa_huge_mask_backward(make: Make, *, heads: int = 8, length: int = 49_999) -> Step:
    """Backward of bfloat16 attention with a boolean mask of more than 2**31 entries."""
    q, k, v = (
        make.randn(1, heads, length, 64, dtype=torch.bfloat16, requires_grad=True) for _ in range(3)
    )
    rows = slice(-64 if make.is_reference else 0, None)
    position = make.tensor(torch.arange(length))
    mask = position[rows, None] >= position

    def step() -> dict[str, torch.Tensor]:
        y = F.scaled_dot_product_attention(q[:, :, rows], k, v, mask)[:, :, -64:]
        grads = make.grads(y, {"q": q, "k": k, "v": v})
        return {"y": y, **grads, "grad_q": grads["grad_q"][:, :, -64:]}

    return step
