from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/156173",
    family="indexing",
    symptom="grad_table off by",
    differs="Every term of the gradient is 1, so a sum that is kept in float16 stalls at 2048.",
    workaround="Index a float32 copy.",
    variants={"reported": {}, "repeats_1024": {"repeats": 1024}},
)
def index_put_half_accumulation(make: Make, *, repeats: int = 16384) -> Step:
    """Backward of a float16 table that is indexed with thousands of repeats of each index."""
    table = make.randn(4, dtype=torch.float16, requires_grad=True)
    index = make.tensor(torch.arange(4).repeat(repeats))

    def step() -> dict[str, torch.Tensor]:
        y = table.expand(repeats, 4) if make.is_reference else table[index]
        return make.grads(y, {"table": table}, torch.ones_like(y))

    return step
