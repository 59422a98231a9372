from __future__ import annotations

import torch
from torch.nn import functional as F

from torchrepro import Make, Step, Variant, case


@case(
    source="https://github.com/linkedin/Liger-Kernel/pull/1248",
    family="kernels",
    symptom=("illegal memory access", "y off by", "y has"),
    differs="Every token goes to all eight experts, and each kernel keeps its first configuration.",
    workaround="Split the tokens.",
    variants={"reported": Variant(faults_gpu=True), "tokens_131072": {"tokens": 2**17}},
    devices="cuda",
    memory=10,
    needs=("liger_kernel.ops.fused_moe", "triton"),
)
def liger_moe_past_2g(make: Make, *, tokens: int = 2**17 + 1024, width: int = 1024) -> Step:
    """Liger's fused mixture of experts, whose activations have more than 2**31 elements."""
    from liger_kernel.ops import fused_moe, fused_moe_kernels

    for kernel in vars(fused_moe_kernels).values():
        del getattr(kernel, "configs", [])[1:]
    last = make.randn(8, 64, dtype=torch.float16)
    up = make.tensor(torch.randn(8, 2 * width, 64) / 8, torch.float16)
    down = make.tensor(torch.randn(8, 64, width) / 32, torch.float16)

    def step() -> dict[str, torch.Tensor]:
        if make.is_reference:
            gate, value = (last @ up.mT).chunk(2, -1)
            return {"y": (F.silu(gate) * value @ down.mT).mean(0)}
        x = F.pad(last, (0, 0, tokens - 8, 0))
        experts = torch.arange(8, dtype=torch.int32, device=x.device).repeat(tokens, 1)
        shares = x.new_full((tokens, 8), 1 / 8)
        return {"y": fused_moe.LigerFusedMoEFunction.apply(x, up, down, experts, shares)[-8:]}

    return step
