from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/181555",
    family="norm",
    symptom=("y off by", "y has NaN"),
    differs="The last eight rows are random and are checked; the others are zeros.",
    workaround="Split the rows.",
    devices="cuda",
    memory=18,
    variants={"reported": {}, "under_4g": {"rows": 2**20 - 1}},
)
def layer_norm_past_4g(make: Make, *, rows: int = 2**20 + 8, width: int = 4096) -> Step:
    """float16 layer_norm on more than 2**32 elements, whose last rows are left unwritten."""
    last = make.randn(8, width, dtype=torch.float16)
    x = last if make.is_reference else F.pad(last, (0, 0, rows - 8, 0))

    def step() -> dict[str, torch.Tensor]:
        return {"y": F.layer_norm(x, (width,))[-8:]}

    return step
