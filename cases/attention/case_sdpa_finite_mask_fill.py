from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/pull/140837",
    family="attention",
    symptom="y off by",
    differs="The report shows the fill value and gives no inputs, so the trigger is inferred.",
    workaround="Use the efficient backend, or zero the masked keys.",
    min_torch="2.5",
    attention="cudnn",
    reaches={"cuda-cudnn": "cudnn_attention"},
    variants={"reported": {}, "score_256": {"score": 256.0}},
)
def sdpa_finite_mask_fill(make: Make, *, length: int = 128, score: float = 2.0**17) -> Step:
    """Keys that score over 65,504, under a boolean mask that cuDNN is given as only -65,504."""
    q, k, v = (torch.randn(1, 2, length, 64) for _ in range(3))
    is_kept = torch.arange(length) < length // 2
    q[..., 0] = 8  # It cancels the scale, so each key's first feature is added to its score.
    k[..., 0] = ~is_kept * score
    q, k, v = (make.tensor(each, torch.bfloat16) for each in (q, k, v))
    mask = make.tensor(is_kept.repeat(1, 1, length, 1))

    def step() -> dict[str, torch.Tensor]:
        return {"y": F.scaled_dot_product_attention(q, k, v, mask)}

    return step
