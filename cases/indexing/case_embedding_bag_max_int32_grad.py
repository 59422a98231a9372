from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/188467",
    family="indexing",
    symptom=("illegal memory access", "grad_table off by"),
    differs="The bag holds the last two rows, which are random, and only they are checked.",
    workaround="Pass int64 indices and offsets.",
    devices="cuda",
    memory=18,
    variants={"reported": Variant(faults_gpu=True), "int64": {"index_type": torch.int64}},
)
def embedding_bag_max_int32_grad(
    make: Make, *, rows: int = 2**15 + 1, width: int = 2**16, index_type: torch.dtype = torch.int32
) -> Step:
    """Backward of a max embedding_bag with int32 indices, in a table of over 2**31 elements."""
    last = make.randn(2, width, requires_grad=True)
    table = last if make.is_reference else F.pad(last, (0, 0, rows - 2, 0))
    indices = make.tensor([rows - 2, rows - 1], index_type)
    offsets = make.tensor([0], index_type)

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference:  # The CPU's backward takes seconds on rows this wide.
            y = last.max(0, keepdim=True).values
        else:
            y = F.embedding_bag(indices, table, offsets, mode="max")
        return {"y": y, **make.grads(y, {"table": last})}

    return step
