"""Liger's multimodal RoPE with cos and sin for each sequence, as transformers 4.47 passes them."""

import sys

import torch
from liger_kernel.ops.qwen2vl_mrope import LigerQwen2VLMRopeFunction

torch.manual_seed(0)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
sections = [8, 12, 12]
q, k = (torch.randn(2, 4, 16, 64, device=DEVICE, requires_grad=True) for _ in range(2))
positions = torch.randint(16, (3, 2, 16, 1), device=DEVICE)
angles = (positions * 1000 ** -torch.linspace(0, 1, 32, device=DEVICE)).repeat(1, 1, 1, 2)
cos, sin = angles.cos(), angles.sin()
turned_q, turned_k = LigerQwen2VLMRopeFunction.apply(q * 1, k * 1, cos, sin, sections)
(turned_q @ turned_k.mT / 8).logsumexp(-1).mean().backward()
print("gradient norm", q.grad.norm().item())

if "--truth" in sys.argv:
    from truth import verdict

    c, s = (
        torch.cat([part[i % 3] for i, part in enumerate(t.split(sections * 2, -1))], -1)[:, None]
        for t in (cos, sin)
    )
    verdict((turned_q, q * c + torch.cat([-q[..., 32:], q[..., :32]], -1) * s))
