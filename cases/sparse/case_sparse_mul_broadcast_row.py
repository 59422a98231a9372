from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/pull/189122",
    family="sparse",
    symptom="y off by",
    differs="The sparse row holds the positive half of random values.",
    workaround="Repeat the sparse row with torch.cat first, or make it dense.",
    variants={"reported": {}, "same_shape": {"rows": 5}},
)
def sparse_mul_broadcast_row(make: Make, *, rows: int = 1) -> Step:
    """A sparse COO tensor of one row is multiplied by a dense matrix of several."""
    gains, x = make.randn(rows, 12).relu(), make.randn(5, 12)

    def step() -> dict[str, torch.Tensor]:
        return {"y": gains * x if make.is_reference else (gains.to_sparse() * x).to_dense()}

    return step
