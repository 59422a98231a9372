from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/pull/178817",
    family="elementwise",
    symptom="y has NaN",
    differs=(
        "The source is the fix, which made the cast saturate. Until then, the NaN was held to be "
        "expected."
    ),
    workaround="Clamp to the range of the type, -448 to 448, before the cast.",
    min_torch="2.1",
    variants={"reported": {}, "in_range": {"largest": 448.0}},
)
def float8_cast_overflow(make: Make, *, largest: float = 1000.0) -> Step:
    """A cast to float8_e4m3fn of finite values beyond its range, for which it has no infinity."""
    x = make.tensor([-largest, -1.75, 0.5, largest])

    def step() -> dict[str, torch.Tensor]:
        return {"y": x.clamp(-448, 448) if make.is_reference else x.to(torch.float8_e4m3fn).float()}

    return step
