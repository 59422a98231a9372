from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/133780",
    family="attention",
    symptom=("batch size must be positive", "attention returned None"),
    differs="torch picks the backend. The report has a refusal, and None in its place counts too.",
    workaround="Use the efficient or the math backend.",
    min_torch="2.3",
    variants={"reported": {}, "batch_1": {"empty": False, "queries": 64}},
)
def sdpa_empty_batch(
    make: Make, *, queries: int = 3952, keys: int = 16, empty: bool = True
) -> Step:
    """float16 attention on a batch of none."""
    q, k, v = (make.randn(1, 10, n, 64, dtype=torch.float16) for n in (queries, keys, keys))
    if empty:
        q, k, v = q[:0], k[:0], v[:0]

    def step() -> dict[str, torch.Tensor]:
        y = F.scaled_dot_product_attention(q, k, v)
        assert y is not None, "attention returned None"
        return {"y": y}

    return step
