"""https://github.com/pytorch/pytorch/issues/196696

Forward-over-forward differentiation of det gives a wrong second derivative.
"""

import sys

import torch
from torch.func import jvp

rest = torch.tensor([[2.0, 1.0], [1.0, 3.0]], dtype=torch.float64)
stretch = torch.tensor([[1.0, 0.0], [0.0, 2.0]], dtype=torch.float64)


def volume(t):
    return torch.det(rest + t * stretch)


def rate(t):
    return jvp(volume, (t,), (torch.ones_like(t),))[1]


now = torch.tensor(0.7, dtype=torch.float64)
speed, acceleration = jvp(rate, (now,), (torch.ones_like(now),))

if "--truth" in sys.argv:
    print("SOUND" if abs(acceleration - 4) < 1e-8 else "FAULT")
else:
    print(speed.item(), acceleration.item())
