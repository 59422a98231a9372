from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/pull/188302",
    family="attention",
    symptom=("illegal memory access", "LSE is not correctly aligned"),
    differs="The upstream gradient is random.",
    workaround="Let the query require a gradient too.",
    min_torch="2.1",
    attention="efficient",
    reaches={"cuda": "efficient_attention"},
    variants={"reported": Variant(faults_gpu=True), "query_too": {"query_too": True}},
)
def sdpa_grad_of_mask_alone(make: Make, *, length: int = 64, query_too: bool = False) -> Step:
    """Backward of attention in which only the float mask requires a gradient."""
    q = make.randn(1, 1, length, 16, requires_grad=query_too)
    k, v = (make.randn(1, 1, length, 16) for _ in range(2))
    mask = make.randn(1, 1, length, length, requires_grad=True)

    def step() -> dict[str, torch.Tensor]:
        y = F.scaled_dot_product_attention(q, k, v, mask)
        return {"y": y, **make.grads(y, {"mask": mask})}

    return step
