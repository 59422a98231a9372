"""https://github.com/pytorch/pytorch/issues/197889

A Python float that changes between calls stays at its second value where it feeds an operator's
scalar parameter.
"""

import sys

import torch
import torch.nn.functional as F

torch.manual_seed(0)
model = torch.nn.Linear(4, 4)
x, y = torch.randn(16, 4), 3 * torch.randn(16, 4)
schedule = [2.0, 1.5, 1.0, 0.5, 0.25]


def loss_at(x, y, s):
    return F.huber_loss(model(x) * s, y, delta=s + 0.1)


fast = torch.compile(loss_at)
with torch.no_grad():
    losses = torch.stack([fast(x, y, s) for s in schedule])

if "--truth" in sys.argv:
    print(
        "SOUND"
        if torch.allclose(losses, torch.stack([loss_at(x, y, s) for s in schedule]), atol=1e-4)
        else "FAULT"
    )
else:
    print(losses.tolist())
