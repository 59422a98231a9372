from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/68326",
    family="reduction",
    symptom="norm off by",
    differs=(
        "It has 2 million equal values, not 100 million random ones. Equal values show the drift "
        "sooner."
    ),
    workaround="Use x.square().sum().sqrt(), or torch.linalg.vector_norm with dtype=torch.float64.",
    variants={"reported": {}, "short": {"length": 1000}},
)
def norm_long_float32(make: Make, *, length: int = 2_000_000) -> Step:
    """The norm of millions of float32 values, whose squares the CPU adds to one running sum."""
    x = make.tensor(torch.full((length,), 0.001))

    def step() -> dict[str, torch.Tensor]:
        return {"norm": x.norm()}

    return step
