from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/91597",
    family="reduction",
    symptom="mean has NaN",
    differs="The sizes and values are the report's own.",
    workaround="Pass dtype=torch.float32 to mean.",
    variants={"reported": {}, "count_60000": {"count": 60_000}},
)
def mean_half_overflow(make: Make, *, count: int = 100_000) -> Step:
    """The mean of more float16 ones than float16 can count."""
    ones = make.tensor(torch.ones(count), torch.float16)

    def step() -> dict[str, torch.Tensor]:
        return {"mean": ones.mean()}

    return step
