from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/issues/144611",
    family="conv",
    symptom="illegal memory access",
    differs=(
        "Only the outputs on which an input lands are checked. It has no bias, as cuBLAS would "
        "meet the fault first while adding one, and call it an error of its own."
    ),
    workaround="Tile the input, or keep cuDNN on.",
    devices="cuda",
    memory=26,
    faults_gpu=True,
    variants={"reported": {}, "small": Variant({"height": 5}, memory=1, faults_gpu=False)},
)
def conv_transpose2d_huge_stride(make: Make, *, height: int = 40_000, stride: int = 200) -> Step:
    """A 1x1 transposed convolution of stride 200, whose output passes 2**31 elements."""
    x, weight = make.randn(10, height, 2), make.randn(10, 2, 1, 1)
    spacing = 1 if make.is_reference else stride

    def step() -> dict[str, torch.Tensor]:
        return {"y": F.conv_transpose2d(x, weight, None, spacing)[:, ::spacing, ::spacing]}

    return step
