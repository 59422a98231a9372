from __future__ import annotations

import math

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


def written_out(make: Make, *, size: int) -> Step:
    terms = make.randn(1, 1, size, size, dtype=torch.float16) * math.inf
    shifted = [F.pad(terms, (i, 2 - i, j, 2 - j)) for i in range(3) for j in range(3)]
    return lambda: {"y": torch.stack(shifted).sum(0)}


@case(
    source="https://github.com/pytorch/pytorch/issues/165744",
    family="conv",
    seen=True,
    symptom="y has NaN",
    differs="The reference is the sum written out, not the CPU's kernel.",
    workaround="Turn cuDNN off, or keep weights finite.",
    reference=written_out,
    min_torch="2.2",
    reaches={"cuda-cudnn": "cudnn_convolution"},
)
def conv_transpose2d_infinite_weight(make: Make, *, size: int = 4) -> Step:
    """A float16 transposed convolution with infinite weights, whose corners must stay infinite."""
    x = make.randn(1, 1, size, size, dtype=torch.float16)
    weight = make.tensor(torch.full((1, 1, 3, 3), math.inf), torch.float16)

    def step() -> dict[str, torch.Tensor]:
        return {"y": F.conv_transpose2d(x, weight)}

    return step
