"""https://github.com/pytorch/pytorch/issues/196704

The second derivative of logaddexp is NaN for finite inputs that lie far apart.
"""

import sys

import torch

margin = torch.tensor([-800.0, -2.0, 0.5, 30.0], dtype=torch.float64, requires_grad=True)
loss = torch.logaddexp(margin, torch.zeros_like(margin)).sum()
(slope,) = torch.autograd.grad(loss, margin, create_graph=True)
(curvature,) = torch.autograd.grad(slope.sum(), margin)

if "--truth" in sys.argv:
    print("SOUND" if torch.allclose(curvature, margin.sigmoid() * (-margin).sigmoid()) else "FAULT")
else:
    print(curvature.tolist())
