from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/pull/192138",
    family="attention",
    symptom="y off by",
    differs="Of the report's five faults, this is the causal key bound. The sizes are chosen here.",
    workaround="Make the key and the value contiguous.",
    min_torch="2.1",
    attention="efficient",
    reaches={"cuda": "efficient_attention"},
    variants={"reported": {}, "queries_66": {"queries": 66}},
)
def sdpa_shared_kv_causal_tail(
    make: Make, *, heads: int = 4, queries: int = 65, keys: int = 128
) -> Step:
    """Causal attention on an expanded key and value, where one query past a tile sees ahead."""
    q = make.randn(1, heads, queries, 64)
    k, v = (make.randn(1, 1, keys, 64).expand(1, heads, keys, 64) for _ in range(2))

    def step() -> dict[str, torch.Tensor]:
        return {"y": F.scaled_dot_product_attention(q, k, v, is_causal=True)}

    return step
