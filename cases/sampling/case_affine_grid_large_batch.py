from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/16365",
    family="sampling",
    symptom="CUDNN_STATUS_EXECUTION_FAILED",
    differs="The transforms are random. torch no longer gives this call to cuDNN.",
    workaround="Split the batch.",
    variants={"reported": {}, "batch_65535": {"batch": 65_535}},
)
def affine_grid_large_batch(make: Make, *, batch: int = 65_536) -> Step:
    """affine_grid for 65,536 transforms."""
    transforms = make.randn(batch, 2, 3)

    def step() -> dict[str, torch.Tensor]:
        return {"grid": F.affine_grid(transforms, [batch, 1, 2, 2], align_corners=True)}

    return step
