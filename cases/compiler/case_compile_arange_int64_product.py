from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/175966",
    family="compiler",
    compiled=True,
    symptom="ticks differs",
    differs="The function takes no unused input.",
    workaround="Make the range outside the compiled function, and pass it in.",
    min_torch="2.0",
    variants={"reported": {}, "within_int32": {"period": 10**8}},
)
def compile_arange_int64_product(make: Make, *, count: int = 11, period: int = 10**9) -> Step:
    """A compiled int64 arange times a constant tensor, with products past 2^31."""
    device = make.device

    def ticks() -> torch.Tensor:
        return torch.arange(count, device=device) * torch.tensor([period], device=device)

    run = make.compile(ticks)

    def step() -> dict[str, torch.Tensor]:
        return {"ticks": run()}

    return step
