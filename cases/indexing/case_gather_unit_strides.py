from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/129093",
    family="indexing",
    symptom="y off by",
    differs="Only gather is called, not take_along_dim.",
    workaround="Make the index contiguous.",
    variants={"reported": {}, "contiguous": {"is_contiguous": True}},
)
def gather_unit_strides(make: Make, *, columns: int = 100, is_contiguous: bool = False) -> Step:
    """gather along axis 0, by an expanded index of one row whose strides are (1, 1, 0)."""
    x = make.randn(10, columns, 4, dtype=torch.float64)
    index = make.randint(10, (columns,)).as_strided((1, columns, 4), (1, 1, 0))
    if is_contiguous or make.is_reference:
        index = index.contiguous()

    def step() -> dict[str, torch.Tensor]:
        return {"y": x.gather(0, index)}

    return step
