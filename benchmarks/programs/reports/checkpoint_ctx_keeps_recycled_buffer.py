"""https://github.com/bitsandbytes-foundation/bitsandbytes/issues/2034

A Function that keeps its weight on ctx ignores the checkpoint's recomputed weight and reads a
staging buffer that another layer has since refilled.
"""

import sys

import torch
from torch.utils.checkpoint import checkpoint


class FrozenMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.weight = weight
        return x @ weight

    @staticmethod
    def backward(ctx, g):
        return g @ ctx.weight.T, None


torch.manual_seed(0)
offloaded, staging = (
    [torch.randn(6, 6) / 2 for _ in range(3)],
    [torch.empty(6, 6) for _ in range(2)],
)
prompt = torch.randn(4, 6, requires_grad=True)


def layer(x, i):
    return FrozenMatmul.apply(x, staging[i % 2].copy_(offloaded[i]))


h = prompt
for i in range(3):
    h = checkpoint(layer, h, i, use_reentrant=False).tanh()
h.square().sum().backward()

if "--truth" in sys.argv:
    h = prompt
    for weight in offloaded:
        h = (h @ weight).tanh()
    print(
        "SOUND"
        if torch.allclose(prompt.grad, torch.autograd.grad(h.square().sum(), prompt)[0], atol=1e-5)
        else "FAULT"
    )
else:
    print(prompt.grad.norm().item())
