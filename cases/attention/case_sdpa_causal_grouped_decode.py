from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://docs.nvidia.com/deeplearning/cudnn/backend/latest/release-notes.html",
    family="attention",
    symptom="y off by",
    differs=(
        "A known issue of cuDNN 9.18.1 that gives no shapes and no symptom; wrong values are "
        "assumed."
    ),
    workaround="Repeat the key and value heads.",
    min_torch="2.5",
    attention="cudnn",
    reaches={"cuda-cudnn": "cudnn_attention"},
    variants={"reported": {}, "equal_heads": {"key_heads": 8}},
)
def sdpa_causal_grouped_decode(
    make: Make, *, heads: int = 8, key_heads: int = 2, keys: int = 128
) -> Step:
    """A causal decoding step of bfloat16 attention with fewer key heads than query heads."""
    q = make.randn(2, heads, 1, 64, dtype=torch.bfloat16)
    k, v = (make.randn(2, key_heads, keys, 64, dtype=torch.bfloat16) for _ in range(2))

    def step() -> dict[str, torch.Tensor]:
        return {"y": F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)}

    return step
