from __future__ import annotations

import torch

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/174049",
    family="compiler",
    symptom="y off by",
    differs="There are 4 heads, and the divisor is 2.",
    workaround="Call scaled_dot_product_attention with scale=.",
    variants={"reported": {}, "usual_divisor": {"divisor": 8.0}, "batch_2": {"batch": 2}},
    min_torch="2.1",
    compiled=True,
)
def compile_attention_scale_ignored(make: Make, *, batch: int = 1, divisor: float = 2.0) -> Step:
    """Compiled hand-written attention with a mask, whose divisor is not the root of its width."""
    q, k, v = (make.randn(batch, 16, 4, 64) for _ in range(3))
    mask = make.randn(1, 1, 16, 16)

    @make.compile
    def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        q, k, v = (each.permute(0, 2, 1, 3) for each in (q, k, v))
        scores = (q @ k.transpose(-2, -1)).div(divisor) + mask
        return scores.softmax(-1) @ v

    @torch.no_grad()
    def step() -> dict[str, torch.Tensor]:
        return {"y": attention(q, k, v)}

    return step
