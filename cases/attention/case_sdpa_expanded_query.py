from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    kind="found",
    family="attention",
    symptom="y off by",
    workaround="Make the query contiguous.",
    variants={"reported": {}, "contiguous": {"expanded": False}},
    min_torch="2.0",
)
def sdpa_expanded_query(make: Make, *, expanded: bool = True) -> Step:
    """Attention with one head, whose query is a pooled feature map expanded along the sequence.

    The head's axis then has a stride of 1, and the sequence's a stride of 0.
    """
    pooled = make.randn(16, 8, 1, 1)[:2]  # A kernel that reads on meets the same values each time.
    query = pooled.permute(0, 2, 3, 1).expand(2, 1, 4, 8)
    key, value = make.randn(2, 1, 6, 8), make.randn(2, 1, 6, 8)
    if make.is_reference or not expanded:
        query = query.contiguous()

    def step() -> dict[str, torch.Tensor]:
        return {"y": F.scaled_dot_product_attention(query, key, value)}

    return step
