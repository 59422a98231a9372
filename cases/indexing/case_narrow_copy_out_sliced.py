from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/84577",
    family="indexing",
    symptom="memory off by",
    differs="Only the last axis of out has gaps, and the memory in them is checked too.",
    workaround="Call it without out=, and copy its result.",
    variants={
        "reported": Variant(devices="cpu"),  # Only the CPU has narrow_copy with out=.
        "contiguous": Variant({"stride": 1}, devices="cpu"),
        "pooling": {"pools": True},
        "pooling_contiguous": {"pools": True, "stride": 1},
    },
)
def narrow_copy_out_sliced(make: Make, *, stride: int = 2, pools: bool = False) -> Step:
    """narrow_copy, or avg_pool3d, into an out= tensor that is a slice of a larger one."""
    x = make.randn(2, 3, 4, 4, 4)
    function: Any = F.avg_pool3d if pools else torch.narrow_copy
    arguments, sizes = ((2,), (2, 2)) if pools else ((4, 1, 2), (4, 4))

    def step() -> dict[str, torch.Tensor]:
        memory = x.new_zeros(2, 3, *sizes, 2 * stride)
        if make.is_reference:
            memory[..., ::stride] = function(x, *arguments)
        else:
            function(x, *arguments, out=memory[..., ::stride])
        return {"memory": memory}

    return step
