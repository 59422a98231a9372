from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/193006",
    family="reduction",
    symptom="norm has the wrong Inf",
    differs="The upstream gradient is random, not 1.",
    workaround="Pass dtype=torch.float64, or divide by the largest magnitude first.",
    variants={"reported": {}, "below_1e19": {"largest": 1e18}},
)
def norm_square_overflow(make: Make, *, largest: float = 1e20) -> Step:
    """A norm that float32 can hold, though it cannot hold the sum of squares."""
    x = make.tensor([largest, 1.0, 1.0], requires_grad=True)

    def step() -> dict[str, torch.Tensor]:
        norm = torch.linalg.norm(x)
        return {"norm": norm, **make.grads(norm, {"x": x})}

    return step
