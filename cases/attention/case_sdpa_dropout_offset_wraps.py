from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/pull/188015",
    family="attention",
    symptom="the backward drew another mask",
    differs="The inputs are float16, and there is one head.",
    workaround="Split the batch, or use the flash backend.",
    variants={"reported": {}, "batch_16": {"batch": 16}},
    devices="cuda",
    reference=None,
    min_torch="2.1",
    memory=2,
    attention="efficient",
    reaches={"cuda": "efficient_attention"},
)
def sdpa_dropout_offset_wraps(make: Make, *, batch: int = 17, length: int = 16384) -> Step:
    """Memory-efficient attention with dropout, over more than 2**32 pairs of a query and a key."""
    q, k, v = (make.randn(batch, 1, length, 32, dtype=torch.float16) for _ in range(3))
    v.requires_grad_()

    def step() -> dict[str, torch.Tensor]:
        y = F.scaled_dot_product_attention(q, k, v, dropout_p=0.3)
        grad = make.grads(y, {"v": v}, y.detach())["grad_v"]
        # y is linear in v, so with one mask in both passes these two products are equal.
        through_v, through_y = ((a.float() * b).sum((1, 2, 3)) for a, b in ((v, grad), (y, y)))
        assert torch.allclose(through_v, through_y, rtol=0.02), "the backward drew another mask"
        return {}

    return step
