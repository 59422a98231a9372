from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/128971",
    family="attention",
    symptom="forward AD",
    differs="The shapes are adapted.",
    workaround="Use the math backend: torch.nn.attention.sdpa_kernel(SDPBackend.MATH).",
    min_torch="2.0",
    variants={"reported": {}, "reverse_mode": {"forward_mode": False}},
)
def sdpa_forward_ad(
    make: Make, *, length: int = 8, head: int = 16, forward_mode: bool = True
) -> Step:
    """Forward-mode differentiation, with torch.func.jvp, through fused attention."""
    primals, tangents = (tuple(make.randn(2, 2, length, head) for _ in "qkv") for _ in range(2))

    def step() -> dict[str, torch.Tensor]:
        if not forward_mode:
            q, k, v = (each.requires_grad_() for each in primals)
            y = F.scaled_dot_product_attention(q, k, v)
            return {"y": y, **make.grads(y, {"q": q, "k": k, "v": v})}
        y, slope, *_ = torch.func.jvp(F.scaled_dot_product_attention, primals, tangents)
        return {"y": y, "slope": slope}

    return step
