from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/138529",
    family="attention",
    symptom="cuDNN Frontend error",
    differs="The values are random.",
    workaround="Use the flash backend.",
    devices="cuda",
    reference="same-device",
    memory=6,
    min_torch="2.5",
    attention="cudnn",
    reaches={"cuda-cudnn": "cudnn_attention"},
    variants={
        "reported": {},
        "queries_64": Variant({"queries": 64, "heads": 2, "keys": 512}, memory=1),
    },
)
def sdpa_one_query_backward(
    make: Make, *, heads: int = 16, keys: int = 65_536, queries: int = 1
) -> Step:
    """Backward of bfloat16 cuDNN attention from one query to 65,536 keys."""
    q, k, v = (
        make.randn(1, heads, n, 64, dtype=torch.bfloat16, requires_grad=True, on_device=True)
        for n in (queries, keys, keys)
    )

    def step() -> dict[str, torch.Tensor]:
        y = F.scaled_dot_product_attention(q, k, v)
        return {"y": y, **make.grads(y, {"q": q, "k": k, "v": v})}

    return step
