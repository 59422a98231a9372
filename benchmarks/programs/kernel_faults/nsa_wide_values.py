"""fla's native sparse attention with values wider than 128: dq and dk subtract delta once for each
tile.
"""

import sys

import torch
import torch.nn.functional as F
from fla.ops.nsa import parallel_nsa

torch.manual_seed(0)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
length = 64 if DEVICE == "cuda" else 32
q = torch.randn(1, length, 16, 64, device=DEVICE).half().requires_grad_()
k = torch.randn(1, length, 1, 64, device=DEVICE).half().requires_grad_()
v = torch.randn(1, length, 1, 256, device=DEVICE).half().requires_grad_()
blocks = torch.arange(2, device=DEVICE).expand(1, length, 1, 2).contiguous()
out = parallel_nsa(q, k, v, block_indices=blocks, block_counts=2, block_size=32)
out.float().square().sum().backward()
print("gradient norm", q.grad.float().norm().item())

if "--truth" in sys.argv:
    from truth import verdict

    a, b, c = (t.float().transpose(1, 2).expand(1, 16, -1, -1) for t in (q, k, v))
    plain = F.scaled_dot_product_attention(a, b, c, is_causal=True).square().sum()
    verdict(*zip((q.grad, k.grad, v.grad), torch.autograd.grad(plain, (q, k, v)), strict=False))
