from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/116350",
    family="attention",
    symptom="derivative for",
    differs="float32, where the report has float16 on CUDA.",
    workaround="Use the math backend: torch.nn.attention.sdpa_kernel(SDPBackend.MATH).",
    min_torch="2.0",
    variants={"reported": {}, "first_order": {"second_order": False}},
)
def sdpa_double_backward(
    make: Make, *, length: int = 8, head: int = 16, second_order: bool = True
) -> Step:
    """A gradient penalty, which is a second derivative, through fused attention."""
    inputs = {name: make.randn(2, 2, length, head, requires_grad=True) for name in "qkv"}

    def step() -> dict[str, torch.Tensor]:
        y = F.scaled_dot_product_attention(inputs["q"], inputs["k"], inputs["v"])
        slope = make.grads(y, inputs, create_graph=second_order)["grad_q"]
        if not second_order:
            return {"slope": slope}
        return make.grads(slope.square().sum(), inputs)

    return step
