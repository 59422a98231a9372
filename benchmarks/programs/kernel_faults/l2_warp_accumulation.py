"""fla's L2Wrap under gradient accumulation: the penalty's gradient ignores the upstream one."""

import sys

import torch
import torch.nn.functional as F
from fla.modules.l2warp import l2_warp

torch.manual_seed(0)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
head = torch.nn.Linear(32, 100, device=DEVICE)
for _micro_batch in range(4):
    logits = head(torch.randn(2, 16, 32, device=DEVICE) * 4)
    logits.retain_grad()
    labels = torch.randint(100, (32,), device=DEVICE)
    (l2_warp(F.cross_entropy(logits.flatten(0, 1), labels), logits) / 4).backward()
print("gradient norm", head.weight.grad.norm().item())

if "--truth" in sys.argv:
    from truth import verdict

    x = logits.detach().requires_grad_()
    plain = torch.autograd.grad(F.cross_entropy(x.flatten(0, 1), labels) / 4, x)[0]
    verdict((logits.grad - plain, torch.autograd.grad(1e-4 * x.amax(-1).square().mean() / 8, x)[0]))
