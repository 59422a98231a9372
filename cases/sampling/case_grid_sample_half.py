from __future__ import annotations

import math

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/96429",
    family="sampling",
    symptom=("y has NaN", "y off by"),
    differs=(
        "The report is about CUDA; the CPU kernel fails too, once a plane passes 32,768 pixels. "
        "The image is smooth, so that rounding a coordinate to float16 does not count."
    ),
    workaround="Sample in float32.",
    variants={"reported": {}, "size_181": {"size": 181}, "size_182": {"size": 182}},
)
def grid_sample_half(make: Make, *, size: int = 192, out: int = 112, channels: int = 3) -> Step:
    """Bilinear grid_sample of a float16 image of 192x192 on an identity grid."""
    if not make.is_reference and make.device.type == "cpu" and torch.__version__ < "2.6":
        make.skip("float16 grid_sample needs torch 2.6 on a CPU")
    wave = torch.linspace(0, 3, size)
    pixels = (2 + wave.sin()[:, None] * wave.cos()).flatten().repeat(channels)
    # A 16-bit offset wraps to before the image. NaN there makes each run fail in the same way.
    guarded = make.tensor(F.pad(pixels, (2**15, 0), value=math.nan), torch.float16)
    image = guarded[2**15 :].view(1, channels, size, size)
    identity = F.affine_grid(torch.eye(2, 3)[None], [1, channels, out, out], align_corners=False)
    grid = make.tensor(identity, torch.float16)

    def step() -> dict[str, torch.Tensor]:
        return {"y": F.grid_sample(image, grid, align_corners=False)}

    return step
