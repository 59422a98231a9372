"""fla's RWKV-7 output gate on more than 65,536 tokens: the second chunk is masked away."""

import sys

import torch
from fla.ops.rwkv7.gate_output_correction import gate_output_correction

torch.manual_seed(0)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
length = 65536 + 512
r, k, v = (torch.randn(1, length, 1, 64, device=DEVICE) for _ in range(3))
o, g = (torch.randn(1, length, 64, device=DEVICE) for _ in range(2))
r_k = torch.randn(1, 64, device=DEVICE)
out = gate_output_correction(o, r, k, r_k, v, g)
print("last tokens", out[:, -512:].norm().item())

if "--truth" in sys.argv:
    from truth import verdict

    verdict(
        (out[:, -512:], ((o + ((r * k * r_k).sum(-1, keepdim=True) * v).flatten(2)) * g)[:, -512:])
    )
