from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/134995",
    family="attention",
    symptom="attn_bias is not correctly aligned",
    differs="One float32 attention call stands for the report's language model.",
    workaround="Pad the keys and the mask to a multiple of 8.",
    min_torch="2.1",
    reaches={"cuda": "efficient_attention"},
    variants={"reported": {}, "keys_360": {"keys": 360}},
)
def sdpa_save_on_cpu(make: Make, *, queries: int = 4, keys: int = 361) -> Step:
    """Backward of masked attention whose forward ran under save_on_cpu, with 361 keys."""
    q, k, v = (make.randn(1, 8, n, 64, requires_grad=True) for n in (queries, keys, keys))
    mask = make.randn(1, 1, queries, keys)

    def step() -> dict[str, torch.Tensor]:
        with torch.autograd.graph.save_on_cpu():
            y = F.scaled_dot_product_attention(q, k, v, mask)
        return {"y": y, **make.grads(y, {"q": q, "k": k, "v": v})}

    return step
