from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/197895",
    family="compiler",
    compiled=True,
    symptom="bucket off by",
    differs="Only float64 is tried, with one divisor.",
    workaround="Divide outside the compiled function.",
    min_torch="2.0",
    variants={"reported": {}, "exact_width": {"width": 0.125}},
)
def compile_floor_divide(make: Make, *, width: float = 0.1) -> Step:
    """Compiled floating-point floor division whose true quotient is just under a whole number."""
    values = make.tensor([0.5, 1.0, 2.0, 6.0], torch.float64)
    widths = make.tensor([width] * 4, torch.float64)
    run = make.compile(lambda values, widths: values // widths)

    def step() -> dict[str, torch.Tensor]:
        return {"bucket": run(values, widths)}

    return step
