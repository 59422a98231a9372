from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/191937",
    family="attention",
    symptom=("y off by", "y has NaN"),
    differs=(
        "The values are random, and heads have 64 features, not 512. The mask is additive, and is "
        "a corner of a larger one, so that the rows which the kernel reads past its end are fixed."
    ),
    workaround="Make the key and the value contiguous.",
    min_torch="2.1",
    attention="efficient",
    reaches={"cuda": "efficient_attention"},
    variants={"reported": {}, "length_66": {"length": 66}},
)
def sdpa_shared_kv_tail_mask(make: Make, *, heads: int = 8, length: int = 65) -> Step:
    """Masked attention whose heads share an expanded key and value, with one query past a tile."""
    q = make.randn(1, heads, length, 64, dtype=torch.bfloat16)
    k, v = (make.randn(1, 1, length, 64, dtype=torch.bfloat16).expand_as(q) for _ in range(2))
    # Rows of a multiple of eight elements are not copied for alignment.
    mask = make.randn(1, 1, length + heads, 8 * length, dtype=torch.bfloat16)[..., :length, :length]

    def step() -> dict[str, torch.Tensor]:
        return {"y": F.scaled_dot_product_attention(q, k, v, mask)}

    return step
