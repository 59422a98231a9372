from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/pytorch/pytorch/pull/185024",
    family="sampling",
    symptom=("invalid configuration", "invalid argument"),
    differs="The length and the padding are adapted.",
    workaround="Split the batch.",
    variants={
        "reported": {},
        "batch_65535": {"batch": 65_535},
        "channels_65536": Variant({"batch": 1, "channels": 65_536}, devices="cuda"),
    },
)
def reflection_pad_large_batch(make: Make, *, batch: int = 65_536, channels: int = 1) -> Step:
    """Backward of 1-D reflection padding on a batch of 65,536."""
    x = make.randn(batch, channels, 4, requires_grad=True)

    def step() -> dict[str, torch.Tensor]:
        y = F.pad(x, (1, 1), mode="reflect")
        return {"y": y, **make.grads(y, {"x": x})}

    return step
