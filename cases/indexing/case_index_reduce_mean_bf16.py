from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/139242",
    family="indexing",
    symptom="mean off by",
    differs="The index is int64, not int32.",
    workaround="Reduce in float32.",
    variants={"reported": {}, "count_128": {"count": 128}},
)
def index_reduce_mean_bf16(make: Make, *, count: int = 512) -> Step:
    """index_reduce takes the mean of more than 256 bfloat16 values in one slot."""
    values = make.tensor(torch.arange(count) % 2, torch.bfloat16)
    slots = make.tensor([0] * count)

    def step() -> dict[str, torch.Tensor]:
        return {"mean": values.new_zeros(1).index_reduce(0, slots, values, "mean")}

    return step
