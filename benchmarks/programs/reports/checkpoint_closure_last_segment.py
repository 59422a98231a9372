"""https://github.com/pytorch/pytorch/issues/11944

Every checkpointed segment is recomputed with the last one's weight, which takes all the gradient.
"""

import sys

import torch
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)
weights = [torch.randn(4, 3, requires_grad=True) for _ in range(3)]
x = torch.randn(8, 12, requires_grad=True)

out = 0
for weight, columns in zip(weights, x.split(4, dim=1), strict=True):

    def segment(part):
        return part @ weight  # noqa: B023

    out = out + checkpoint(segment, columns, use_reentrant=True)
out.square().mean().backward()

if "--truth" in sys.argv:
    (right,) = torch.autograd.grad((x @ torch.cat(weights)).square().mean(), weights[-1])
    print("SOUND" if torch.allclose(weights[-1].grad, right, atol=1e-5) else "FAULT")
else:
    print(weights[-1].grad.norm().item())
