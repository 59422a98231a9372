from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/pull/191576",
    family="attention",
    symptom="second_grad_q off by",
    differs="The shapes are adapted.",
    workaround="Make the upstream gradient contiguous.",
    min_torch="2.5",
    attention="cudnn",
    isolate=True,
    reaches={"cuda-cudnn": "cudnn_attention"},
    variants={"reported": {}, "both_dense": {"width": 64}},
)
def sdpa_stale_backward_plan(make: Make, *, length: int = 128, width: int = 128) -> Step:
    """Two attention backward calls of one shape: a dense upstream gradient, then a padded one."""
    inputs = {
        name: make.randn(2, 4, length, 64, dtype=torch.bfloat16, requires_grad=True)
        for name in "qkv"
    }
    padded = make.randn(2, 4, length, width, dtype=torch.bfloat16)[..., :64]

    def step() -> dict[str, torch.Tensor]:
        found = {}
        for call, upstream in (("first", padded.contiguous()), ("second", padded)):
            y = F.scaled_dot_product_attention(inputs["q"], inputs["k"], inputs["v"])
            for name, grad in make.grads(y, inputs, upstream).items():
                found[f"{call}_{name}"] = grad
        return found

    return step
