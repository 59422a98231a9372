from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, case


@case(
    source="https://github.com/fla-org/flash-linear-attention/pull/1033",
    family="kernels",
    symptom=("grad_q off by", "grad_k off by"),
    differs="Every block is selected, so that it equals causal attention.",
    workaround="Attend to the values in slices of at most 128 features.",
    variants={"reported": {}, "width_128": {"width": 128}},
    devices="cuda",
    needs=("fla", "triton"),
)
def fla_nsa_wide_values(make: Make, *, width: int = 256) -> Step:
    """Backward of fla's native sparse attention, with values of more than 128 features."""
    from fla.ops.nsa import parallel_nsa

    shapes = (1, 32, 16, 64), (1, 32, 1, 64), (1, 32, 1, width)
    q, k, v = (make.randn(each, dtype=torch.float16, requires_grad=True) for each in shapes)
    blocks = make.tensor(torch.zeros(1, 32, 1, 1, dtype=torch.int64))

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference:
            a, b, c = (each.transpose(1, 2).expand(1, 16, -1, -1) for each in (q, k, v))
            y = F.scaled_dot_product_attention(a, b, c, is_causal=True).transpose(1, 2)
        else:
            y = parallel_nsa(q, k, v, block_indices=blocks, block_counts=1, block_size=32)
        return {"y": y, **make.grads(y, {"q": q, "k": k})}

    return step
