from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, Tolerance, case


@case(
    source="https://github.com/NVIDIA/cudnn-frontend/issues/160",
    family="attention",
    symptom="has NaN",
    differs="It goes through torch, with scores near -128, at which an unmasked tile overflows.",
    workaround="Use the flash backend.",
    min_torch="2.5",
    attention="cudnn",
    reaches={"cuda-cudnn": "cudnn_attention"},
    tolerance={"grad_q": Tolerance(0.15, "the keys' common offset cancels and magnifies rounding")},
    variants={"reported": {}, "full_tile": {"length": 128}},
)
def sdpa_partial_tile(make: Make, *, length: int = 2) -> Step:
    """Backward of unmasked bfloat16 attention over two tokens, which do not fill a tile."""
    drawn = torch.randn(3, 2, 4, length, 64) / 2 + torch.tensor([4, -4, 0]).view(3, 1, 1, 1, 1)
    inputs = {name: make.tensor(each, torch.bfloat16, True) for name, each in zip("qkv", drawn)}

    def step() -> dict[str, torch.Tensor]:
        y = F.scaled_dot_product_attention(inputs["q"], inputs["k"], inputs["v"])
        return {"y": y, **make.grads(y, inputs)}

    return step
