from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    kind="found",
    family="linalg",
    symptom=("y has NaN", "y off by"),
    workaround="Take the exponential in float32.",
    variants={"reported": {}, "float32": {"dtype": torch.float32}},
)
def matrix_exp_16_bit(make: Make, *, dtype: torch.dtype = torch.bfloat16) -> Step:
    """matrix_exp of one small bfloat16 matrix."""
    x = make.randn(5, 5, dtype=dtype)

    def step() -> dict[str, torch.Tensor]:
        return {"y": torch.linalg.matrix_exp(x)}

    return step
