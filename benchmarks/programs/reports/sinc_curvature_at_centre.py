"""https://github.com/pytorch/pytorch/issues/196703

The second derivative of sinc is NaN at zero.
"""

import math
import sys

import torch

offsets = torch.linspace(-2, 2, 9, dtype=torch.float64, requires_grad=True)
taps = torch.sinc(offsets)
(slope,) = torch.autograd.grad(taps.sum(), offsets, create_graph=True)
(curvature,) = torch.autograd.grad(slope.sum(), offsets)

if "--truth" in sys.argv:
    print("SOUND" if math.isclose(curvature[4], -(math.pi**2) / 3, rel_tol=1e-6) else "FAULT")
else:
    print(curvature.tolist())
