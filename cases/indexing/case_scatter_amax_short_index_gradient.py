from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/pull/188843",
    family="indexing",
    symptom="grad_source off by",
    differs="Each row of the source holds one value throughout, so its other columns tie.",
    workaround="Narrow the source to the index's shape.",
    variants={"reported": {}, "full_index": {"columns": 3}},
)
def scatter_amax_short_index_gradient(make: Make, *, columns: int = 1) -> Step:
    """Backward of scatter_reduce("amax") with an index that has fewer columns than its source."""
    source = make.tensor(torch.randn(8, 1).repeat(1, 3), requires_grad=True)
    index = make.tensor(torch.arange(8)[:, None].repeat(1, columns) % 2)

    def step() -> dict[str, torch.Tensor]:
        read = source[:, :columns] if make.is_reference else source
        y = source.new_zeros(2, 3).scatter_reduce(0, index, read, "amax", include_self=False)
        return {"y": y, **make.grads(y, {"source": source})}

    return step
