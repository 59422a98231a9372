from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/185337",
    family="compiler",
    symptom="the cast was dropped",
    differs="What the cast loses is held against eager's, element by element.",
    workaround="Cast to float16 outside the compiled function.",
    variants={"reported": {}, "cast_outside": {"casts_inside": False}},
    reference=None,
    min_torch="2.1",
    compiled=True,
)
def compile_half_round_trip(make: Make, *, casts_inside: bool = True) -> Step:
    """Compiled code casts float32 to float16 and back, to measure what the cast loses."""
    weight = make.randn(16, 64)

    @make.compile
    def lost(weight: torch.Tensor, stored: torch.Tensor) -> torch.Tensor:
        return weight - (weight.half() if casts_inside else stored).float()

    def step() -> dict[str, torch.Tensor]:
        y = lost(weight, weight.half())
        assert torch.equal(y, weight - weight.half().float()), "the cast was dropped"
        return {"y": y}

    return step
