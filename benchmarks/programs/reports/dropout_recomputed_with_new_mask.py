"""https://github.com/openai/guided-diffusion/issues/167

A hand-written checkpoint reruns dropout in the backward pass with another mask.
"""

import sys

import torch


class Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, block, x, *weights):
        ctx.block, ctx.x, ctx.weights = block, x, weights
        return block(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.x.detach().requires_grad_()
        with torch.enable_grad():
            out = ctx.block(x)
        return None, *torch.autograd.grad(out, (x, *ctx.weights), grad)


torch.manual_seed(0)
block = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.SiLU(), torch.nn.Dropout(0.3))
x, noise = torch.randn(2, 16, 8)
torch.manual_seed(1)
(Recompute.apply(block, x, *block.parameters()) - noise).square().mean().backward()

if "--truth" in sys.argv:
    torch.manual_seed(1)
    (right,) = torch.autograd.grad((block(x) - noise).square().mean(), block[0].weight)
    print("SOUND" if torch.allclose(block[0].weight.grad, right, atol=1e-6) else "FAULT")
else:
    print(block[0].weight.grad.norm().item())
