from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/189895",
    family="compiler",
    compiled=True,
    symptom="offsets differs",
    differs="The cumsum, which the report says is not needed, is left out.",
    workaround="Pad outside the compiled function.",
    min_torch="2.0",
    variants={"reported": {}, "short": {"tokens": 512}},
)
def compile_pad_split_sum(make: Make, *, tokens: int = 16_384) -> Step:
    """A compiled function puts a zero before the sum of one row, long enough to be split."""
    mask = make.tensor(torch.ones(1, tokens, dtype=torch.bool))

    def offsets(mask: torch.Tensor) -> torch.Tensor:
        return F.pad(mask.sum(-1, dtype=torch.int32), (1, 0))

    run = make.compile(offsets)

    def step() -> dict[str, torch.Tensor]:
        return {"offsets": run(mask)}

    return step
