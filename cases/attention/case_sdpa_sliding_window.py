from __future__ import annotations

import math

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/127055",
    family="attention",
    symptom="y has NaN",
    differs=(
        "Attention is called directly, on random values, not through MultiheadAttention on ones."
    ),
    workaround="Use the math backend, or a large finite number in place of -inf.",
    min_torch="2.0",
    variants={"reported": {}, "length_512": {"length": 512}},
)
def sdpa_sliding_window(make: Make, *, length: int = 640, window: int = 10) -> Step:
    """A sliding-window mask over 640 tokens, which hides a block of keys from late queries."""
    q, k, v = (make.randn(1, 1, length, 4) for _ in range(3))
    age = torch.arange(length)[:, None] - torch.arange(length)
    mask = make.tensor(torch.zeros(age.shape).masked_fill((age < 0) | (age >= window), -math.inf))

    def step() -> dict[str, torch.Tensor]:
        return {"y": F.scaled_dot_product_attention(q, k, v, mask)}

    return step
