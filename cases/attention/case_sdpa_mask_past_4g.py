from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/187227",
    family="attention",
    symptom="y off by",
    differs="The mask is causal, and the last 64 rows are checked.",
    workaround="Split the queries, or use the cuDNN backend.",
    devices="cuda",
    memory=20,
    min_torch="2.1",
    attention="efficient",
    reaches={"cuda": "efficient_attention"},
    variants={
        "reported": {},
        "length_65536": {"length": 65_536},
        "cudnn": Variant(
            attention="cudnn", min_torch="2.5", reaches={"cuda-cudnn": "cudnn_attention"}
        ),
    },
)
def sdpa_mask_past_4g(make: Make, *, length: int = 66_048) -> Step:
    """Memory-efficient bfloat16 attention with a mask of more than 2**32 entries."""
    q, k, v = (make.randn(1, 1, length, 64, dtype=torch.bfloat16) for _ in range(3))
    rows = slice(-64 if make.is_reference else 0, None)
    position = make.tensor(torch.arange(length))
    mask = position[rows, None] >= position

    def step() -> dict[str, torch.Tensor]:
        return {"y": F.scaled_dot_product_attention(q[:, :, rows], k, v, mask)[:, :, -64:]}

    return step
