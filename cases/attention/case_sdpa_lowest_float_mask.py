from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/110213",
    family="attention",
    symptom=("y has NaN", "y off by"),
    differs="The head size is 8, not 4. The report has NaN in that row, and zeros count too.",
    workaround="Mask with a milder number, such as -1e4, and leave each row one key.",
    min_torch="2.0",
    variants={"reported": {}, "one_key_left": {"whole_row": False}},
)
def sdpa_lowest_float_mask(make: Make, *, length: int = 3, whole_row: bool = True) -> Step:
    """Attention in which one row of the mask is all the lowest float, as left padding makes it."""
    q, k, v = (make.randn(1, 1, length, 8) for _ in range(3))
    mask = make.tensor(torch.ones(1, 1, length, length))
    if whole_row:
        mask[:, :, 0] = torch.finfo(torch.float32).min
    else:
        mask[:, :, 0, 1:] = -1e4

    def step() -> dict[str, torch.Tensor]:
        return {"y": F.scaled_dot_product_attention(q, k, v, mask)}

    return step
