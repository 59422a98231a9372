from __future__ import annotations

import torch
from torch import nn

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/issues/160064",
    family="attention",
    symptom="y has NaN",
    differs="The reference is the same call without weights.",
    workaround="Pass need_weights=False.",
    min_torch="2.5",  # From then on, attention gives zeros for a row with no key.
    variants={"reported": {}, "no_weights": {"need_weights": False}},
)
def mha_masked_head_weights(make: Make, *, length: int = 5, need_weights: bool = True) -> Step:
    """MultiheadAttention asked for its weights, with one of three heads wholly masked."""
    attention = make.module(nn.MultiheadAttention(3, 3, batch_first=True))
    x = make.randn(1, length, 3)
    mask = make.tensor([False, False, True]).view(3, 1, 1).repeat(1, length, length)

    def step() -> dict[str, torch.Tensor]:
        wanted = need_weights and not make.is_reference
        return {"y": attention(x, x, x, attn_mask=mask, need_weights=wanted)[0]}

    return step
