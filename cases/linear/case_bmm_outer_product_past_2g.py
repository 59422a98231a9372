from __future__ import annotations

import torch

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/pull/196431",
    family="linear",
    symptom=("illegal memory access", "y off by", "y has NaN"),
    differs="The last eight rows of the last product are checked.",
    workaround="Split the batch, or multiply the factors elementwise with broadcasting.",
    devices="cuda",
    memory=10,
    variants={"reported": Variant(faults_gpu=True), "batch_8192": {"batch": 8192}},
)
def bmm_outer_product_past_2g(make: Make, *, batch: int = 8209, size: int = 512) -> Step:
    """bmm of columns by rows, whose outer products together pass 2**31 elements."""
    columns, rows = make.randn(batch, size, 1), make.randn(batch, 1, size)
    if make.is_reference:
        columns, rows = columns[-1:, -8:], rows[-1:]

    def step() -> dict[str, torch.Tensor]:
        return {"y": torch.bmm(columns, rows)[-1, -8:]}

    return step
