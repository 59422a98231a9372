"""fla's gated RMS norm with a linear layer: the layer's weight gradient uses the output before its
gate.
"""

import sys

import torch
import torch.nn.functional as F
from fla.modules import FusedRMSNormSwishGateLinear

torch.manual_seed(0)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
norm, out = FusedRMSNormSwishGateLinear(64).to(DEVICE), torch.nn.Linear(64, 32, device=DEVICE)
x, gate = (torch.randn(2, 32, 64, device=DEVICE, requires_grad=True) for _ in range(2))
norm(x, gate, out.weight, out.bias).square().sum().backward()
print("gradient norm", out.weight.grad.norm().item())

if "--truth" in sys.argv:
    from truth import verdict

    plain = out(F.rms_norm(x, (64,), norm.weight, 1e-5) * F.silu(gate)).square().sum()
    verdict((out.weight.grad, torch.autograd.grad(plain, out.weight)[0]))
