from __future__ import annotations

import math

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


def inputs(make: Make, length: int) -> list[torch.Tensor]:
    q, k, v = (make.randn(2, 4, length, 8) for _ in range(3))
    return [q * math.nan, k, v]


def written_out(make: Make, *, length: int) -> Step:
    q, k, v = inputs(make, length)
    return lambda: {"y": (q @ k.transpose(2, 3) / math.sqrt(8)).softmax(-1) @ v}


@case(
    source="https://github.com/pytorch/pytorch/issues/141128",
    family="attention",
    symptom="y lacks NaN",
    differs=(
        "The report's 16 tokens have since been fixed. Sequences shorter than a vector have not: "
        "up to 7 tokens with AVX2, and 15 with AVX-512."
    ),
    workaround="Check the query for NaN yourself, or use the math backend.",
    reference=written_out,
    min_torch="2.0",
    variants={
        "reported": {},
        "length_7": {"length": 7},
        "length_16": {"length": 16},
    },
)
def sdpa_nan_query(make: Make, *, length: int = 3) -> Step:
    """Attention over a short sequence whose query is all NaN: the NaN must reach the output."""
    q, k, v = inputs(make, length)

    def step() -> dict[str, torch.Tensor]:
        return {"y": F.scaled_dot_product_attention(q, k, v)}

    return step
