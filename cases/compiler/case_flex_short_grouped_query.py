from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/pytorch/pytorch/pull/185349",
    family="compiler",
    compiled=True,
    symptom=("NoValidChoicesError", "Invalid FlexAttention decode kernel options"),
    differs="The source is a proposed fix. The causal mask and the head size are chosen here.",
    workaround='Pass kernel_options={"FORCE_USE_FLEX_ATTENTION": True}.',
    devices="cuda",
    min_torch="2.6",
    variants={"reported": {}, "one_block": {"length": 64}},
)
def flex_short_grouped_query(make: Make, *, length: int = 100) -> Step:
    """Compiled FlexAttention of 100 tokens with a block mask, and two query heads to a key head."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    q, k, v = (make.randn(1, heads, length, 64, dtype=torch.float16) for heads in (2, 1, 1))
    if make.is_reference:
        k, v = k.expand_as(q), v.expand_as(q)
        return lambda: {"y": F.scaled_dot_product_attention(q, k, v, is_causal=True)}
    causal = create_block_mask(
        lambda _batch, _head, row, key: row >= key, None, None, length, length, device=make.device
    )
    run = make.compile(flex_attention)

    def step() -> dict[str, torch.Tensor]:
        return {"y": run(q, k, v, block_mask=causal, enable_gqa=True)}

    return step
