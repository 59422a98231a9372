from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, Tolerance, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/153700",
    family="conv",
    symptom=("y has NaN", "y has the wrong Inf"),
    differs="One sample and one output channel are kept.",
    workaround="Convolve in float32.",
    devices="cpu",
    min_torch="2.2",
    tolerance={"y": Tolerance(0.05, "the terms of each sum largely cancel")},
    variants={"reported": {}, "float32": Variant({"half": False}, tolerance={})},
)
def conv_transpose2d_half_overflow(
    make: Make, *, height: int = 15, width: int = 23, half: bool = True
) -> Step:
    """A float16 transposed convolution that overflows: it must give infinities, not NaN."""
    dtype = torch.float16 if half else torch.float32
    x = make.tensor(torch.rand(1, 7, height, width) * 9 - 4, dtype)
    weight = make.tensor(torch.full((7, 1, 15, 18), -9990.0), dtype)

    def step() -> dict[str, torch.Tensor]:
        return {"y": F.conv_transpose2d(x, weight, padding=2)}

    return step
