from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/107084",
    family="attention",
    symptom=("y has NaN", "y off by"),
    differs="The shapes are adapted.",
    workaround="Pass a clone as the key, which turns the fast path off.",
    variants={"reported": {}, "cloned_key": {"clone_key": True}},
)
def mha_float_mask_fast_path(make: Make, *, length: int = 5, clone_key: bool = False) -> Step:
    """Self-attention by MultiheadAttention in eval under no_grad, with a finite float mask."""
    attention = make.module(nn.MultiheadAttention(8, 2, batch_first=True)).train(make.is_reference)
    x, bias = make.randn(3, length, 8), make.randn(length, length)
    key = x.clone() if clone_key else x

    def step() -> dict[str, torch.Tensor]:
        with torch.no_grad():
            return {"y": attention(x, key, x, attn_mask=bias, need_weights=False)[0]}

    return step
