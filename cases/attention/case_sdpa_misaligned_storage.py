from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/183484",
    family="attention",
    symptom="misaligned address",
    differs="The values are random.",
    workaround="Clone the query, key and value.",
    min_torch="2.0",
    reaches={"cuda": "efficient_attention"},
    variants={"reported": Variant(faults_gpu=True), "aligned": {"shift": 4}},
)
def sdpa_misaligned_storage(make: Make, *, length: int = 64, shift: int = 1) -> Step:
    """float32 attention on contiguous tensors that start 1, 2 and 3 elements into their storage."""
    count = 6 * 4 * length * 64
    offsets = (shift, 2 * shift, 3 * shift)
    q, k, v = (make.randn(count + each)[each:].view(6, 4, length, 64) for each in offsets)

    def step() -> dict[str, torch.Tensor]:
        return {"y": F.scaled_dot_product_attention(q, k, v)}

    return step
