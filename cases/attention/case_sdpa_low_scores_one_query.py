from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/NVIDIA/cudnn-frontend/issues/1072",
    family="attention",
    symptom=("grad_k has NaN", "grad_v has NaN"),
    differs="It goes through torch, with queries near 4 and keys near -4.",
    workaround="Pass a padding mask, or use the flash backend.",
    min_torch="2.5",
    attention="cudnn",
    reaches={"cuda-cudnn": "cudnn_attention"},
    variants={"reported": {}, "keys_97": {"keys": 97}},
)
def sdpa_low_scores_one_query(make: Make, *, keys: int = 128) -> Step:
    """Key and value gradients of bfloat16 attention from one query, with scores near -128."""
    q, k, v = (
        make.tensor(torch.randn(1, 2, n, 64) / 2 + mean, torch.bfloat16, requires_grad=True)
        for n, mean in ((1, 4), (keys, -4), (keys, 0))
    )

    def step() -> dict[str, torch.Tensor]:
        y = F.scaled_dot_product_attention(q, k, v)
        return {"y": y, **make.grads(y, {"k": k, "v": v})}

    return step
