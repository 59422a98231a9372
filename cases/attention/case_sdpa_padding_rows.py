from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    kind="found",
    family="attention",
    symptom="y off by",
    workaround="Let each padded query see its own key, or zero those rows afterwards.",
    min_torch="2.5",
    attention="cudnn",
    reaches={"cuda-cudnn": "cudnn_attention"},
    variants={"reported": {}, "own_key": {"sees_itself": True}},
)
def sdpa_padding_rows(make: Make, *, sees_itself: bool = False) -> Step:
    """Causal bfloat16 attention over left padding, whose padded queries see no key at all."""
    q, k, v = (make.randn(2, 4, 24, 16, dtype=torch.bfloat16) for _ in range(3))
    positions, padding = torch.arange(24), torch.tensor([5, 0]).view(2, 1, 1, 1)
    allowed = (positions <= positions[:, None]) & (positions >= padding)
    if sees_itself:
        allowed = allowed | (positions == positions[:, None])
    mask = make.tensor(allowed, torch.bool)

    def step() -> dict[str, torch.Tensor]:
        return {"y": F.scaled_dot_product_attention(q, k, v, mask)}

    return step
