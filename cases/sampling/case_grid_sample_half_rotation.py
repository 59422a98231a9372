from __future__ import annotations

import math

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/vision/pull/9658",
    family="sampling",
    symptom=("y has NaN", "y has the wrong Inf", "y off by"),
    differs=(
        "grid_sample is called directly, on one smooth channel with a black border, where the "
        "report calls rotate."
    ),
    workaround="Rotate in float32.",
    variants={"reported": {}, "float32": {"half": False, "size": 256}},
)
def grid_sample_half_rotation(make: Make, *, size: int = 1024, half: bool = True) -> Step:
    """A float16 image of 1024x1024, rotated by 10 degrees with bilinear grid_sample."""
    dtype = torch.float16 if half else torch.float32
    if half and not make.is_reference and make.device.type == "cpu" and torch.__version__ < "2.6":
        make.skip("float16 grid_sample needs torch 2.6 on a CPU")
    hump = torch.linspace(0, math.pi, size).sin()
    # Without NaN before the image, the kernel's stray reads crash in some runs and not in others.
    pixels = F.pad(hump.outer(hump).flatten(), (2**15, 0), value=math.nan)
    image = make.tensor(pixels, dtype)[2**15 :].view(1, 1, size, size)
    cos, sin = math.cos(math.radians(10)), math.sin(math.radians(10))
    turn = torch.tensor([[[cos, -sin, 0], [sin, cos, 0]]])
    grid = make.tensor(F.affine_grid(turn, list(image.shape), align_corners=False), dtype)

    def step() -> dict[str, torch.Tensor]:
        return {"y": F.grid_sample(image, grid, align_corners=False)}

    return step
