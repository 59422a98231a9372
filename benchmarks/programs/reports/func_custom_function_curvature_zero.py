"""https://github.com/pytorch/pytorch/issues/197867

Nested jacfwd through an autograd.Function with its own jvp gives a zero second derivative.
"""

import sys

import torch
from torch.func import jacfwd


class Cube(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.save_for_forward(inputs[0])

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad

    @staticmethod
    def jvp(ctx, tangent):
        return 3 * ctx.saved_tensors[0] ** 2 * tangent


def potential(position):
    return Cube.apply(position).sum()


position = torch.tensor([0.5, 1.5], dtype=torch.float64)
stiffness = jacfwd(jacfwd(potential))(position)

if "--truth" in sys.argv:
    print("SOUND" if torch.allclose(stiffness, torch.diag(6 * position)) else "FAULT")
else:
    print(stiffness.tolist())
