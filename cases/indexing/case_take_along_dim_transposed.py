from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    kind="found",
    family="indexing",
    symptom="view size is not compatible",
    workaround="Make the indices contiguous.",
    variants={"reported": {}, "contiguous": {"transposed": False}},
)
def take_along_dim_transposed(make: Make, *, transposed: bool = True) -> Step:
    """take_along_dim with no dim, which flattens its arguments, on transposed indices."""
    x, indices = make.randn(6), make.randint(6, (3, 2)).t()

    def step() -> dict[str, torch.Tensor]:
        is_odd = transposed and not make.is_reference
        return {"y": torch.take_along_dim(x, indices if is_odd else indices.contiguous())}

    return step
