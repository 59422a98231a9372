from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/fla-org/flash-linear-attention/pull/1031",
    family="kernels",
    symptom=("y off by", "y has"),
    differs="One sequence of 48 tokens is decoded, in float32.",
    workaround="Decode the values in slices of at most 64 features.",
    variants={"reported": {}, "width_64": {"width": 64}},
    devices="cuda",
    needs=("fla", "triton"),
)
def fla_decode_wide_values(make: Make, *, width: int = 320) -> Step:
    """fla's attn_decoding_one_step with values that are wider than one of its tiles."""
    from fla.ops.attn.decoding import attn_decoding_one_step

    shapes = (1, 1, 2, 64), (1, 48, 2, 64), (1, 48, 2, width)
    q, k, v = (make.randn(each) for each in shapes)
    bounds = make.tensor([0, 48])

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference:
            heads = [each.transpose(1, 2) for each in (q, k, v)]
            return {
                "y": F.scaled_dot_product_attention(heads[0], heads[1], heads[2]).transpose(1, 2)
            }
        return {"y": attn_decoding_one_step(q, k, v, cu_seqlens=bounds)}

    return step
