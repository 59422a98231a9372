from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/197434",
    family="compiler",
    symptom="indices differs",
    differs="The pooled values are returned too.",
    workaround="Make the input contiguous outside the compiled function.",
    variants={"reported": {}, "contiguous": {"transposed": False}},
    min_torch="2.0",
    compiled=True,
)
def compile_adaptive_max_pool_transposed(make: Make, *, transposed: bool = True) -> Step:
    """The indices from adaptive_max_pool2d of an input whose height and width are transposed."""
    image = make.randn(2, 4, 12, 12).transpose(2, 3)
    if not transposed:
        image = image.contiguous()
    run = make.compile(lambda image: F.adaptive_max_pool2d(image, (2, 2), return_indices=True))

    def step() -> dict[str, torch.Tensor]:
        return dict(zip(("y", "indices"), run(image)))

    return step
