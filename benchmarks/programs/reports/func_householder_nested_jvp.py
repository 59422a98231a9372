"""https://github.com/pytorch/pytorch/issues/196698

A second derivative of householder_product by jvp of jvp has the wrong size and sign.
"""

import sys

import torch
from torch.func import jvp

one = torch.ones((), dtype=torch.float64)


def reflected(t):
    return torch.linalg.householder_product(
        torch.stack([one, t]).view(2, 1), (2 / (1 + t * t)).view(1)
    ).sum()


def velocity(t):
    return jvp(reflected, (t,), (one,))[1]


t = 0.7 * one
_, acceleration = jvp(velocity, (t,), (one,))

if "--truth" in sys.argv:
    print(
        "SOUND"
        if torch.allclose(
            acceleration,
            (reflected(t + 1e-4) - 2 * reflected(t) + reflected(t - 1e-4)) / 1e-8,
            atol=1e-4,
        )
        else "FAULT"
    )
else:
    print(acceleration.item())
