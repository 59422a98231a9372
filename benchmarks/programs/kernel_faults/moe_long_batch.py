"""Liger's fused MoE with tokens * top_k * 2 * width over 2**31. Autotuning is bypassed, as in the
report's follow-up.
"""

import sys

import torch
import torch.nn.functional as F
from liger_kernel.ops import fused_moe_kernels
from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

torch.manual_seed(0)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
for kernel in vars(fused_moe_kernels).values():
    if hasattr(kernel, "configs"):
        kernel.configs = kernel.configs[:1]
tokens, width = (134_980, 1024) if DEVICE == "cuda" else (24, 64)
x = torch.randn(tokens, 128, device=DEVICE).half()
up = (torch.randn(16, 2 * width, 128, device=DEVICE) / 11).half()
down = (torch.randn(16, 128, width, device=DEVICE) / width**0.5).half()
weights, experts = torch.randn(tokens, 16, device=DEVICE).softmax(-1).topk(8)
out = LigerFusedMoEFunction.apply(x, up, down, experts.int(), weights.half())
print("mean square", out.float().square().mean().item())

if "--truth" in sys.argv:
    from truth import verdict

    gate, value = torch.einsum("th,eih->tei", x[-256:].float(), up.float()).chunk(2, -1)
    each = torch.einsum("tei,ehi->teh", F.silu(gate) * value, down.float())
    mix = torch.zeros_like(each[..., 0]).scatter(1, experts[-256:], weights[-256:])
    verdict((out[-256:], (each * mix[..., None]).sum(1)))
