from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/pull/187504",
    family="attention",
    symptom="y off by",
    differs=(
        "The report gives no shapes. The fused operator is called directly, as torch's own choice "
        "of backend avoids it."
    ),
    workaround="Make the query, key and value contiguous.",
    devices="cpu",
    min_torch="2.3",
    variants={"reported": {}, "contiguous": {"contiguous": True}},
)
def sdpa_cpu_strided_head(
    make: Make, *, length: int = 8, head: int = 16, contiguous: bool = False
) -> Step:
    """The CPU's fused attention on inputs whose last axis is not the innermost."""
    q, k, v = (make.randn(2, 2, length, 2 * head)[..., ::2] for _ in range(3))
    if contiguous:
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference:
            return {"y": F.scaled_dot_product_attention(q, k, v)}
        return {"y": torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v)[0]}

    return step
