from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, Tolerance, case


@case(
    source="https://github.com/pytorch/pytorch/pull/100258",
    family="sampling",
    symptom="y off by",
    differs="The image is random.",
    workaround="Make the image contiguous.",
    devices="cpu",
    min_torch="2.0",
    tolerance={"y": Tolerance(0.01, "each of the two passes rounds to a whole grey level")},
    variants={"reported": {}, "contiguous": {"contiguous": True}},
)
def interpolate_uint8_unsqueezed(
    make: Make, *, size: int = 256, out: int = 224, contiguous: bool = False
) -> Step:
    """Antialiased resizing of a uint8 channels_last image that was indexed and unsqueezed."""
    image = make.randint(256, (1, 3, size, size), dtype=torch.uint8)
    if not contiguous:
        image = image.contiguous(memory_format=torch.channels_last)[0].unsqueeze(0)
    if make.is_reference:
        image = image.double().contiguous()

    def step() -> dict[str, torch.Tensor]:
        y = F.interpolate(image, (out, out), mode="bilinear", antialias=True)
        return {"y": y.to(make.dtype(torch.float32))}

    return step
