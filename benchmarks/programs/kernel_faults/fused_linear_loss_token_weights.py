"""Liger's fused linear cross entropy with reduction="none" and weighted tokens."""

import sys

import torch
import torch.nn.functional as F
from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction as Loss

torch.manual_seed(0)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
head = torch.nn.Linear(64, 512, device=DEVICE)
hidden = torch.randn(32, 64, device=DEVICE, requires_grad=True)
labels, weights = torch.randint(512, (32,), device=DEVICE), torch.rand(32, device=DEVICE)
losses = Loss.apply(hidden, head.weight, labels, head.bias, None, -100, 0.0, 0.0, "none")[0]
(losses * weights).sum().backward()
print("gradient norm", head.weight.grad.norm().item())

if "--truth" in sys.argv:
    from truth import verdict

    plain = (F.cross_entropy(head(hidden), labels, reduction="none") * weights).sum()
    verdict((head.weight.grad, torch.autograd.grad(plain, head.weight)[0]))
