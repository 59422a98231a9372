"""https://github.com/pytorch/pytorch/issues/84864

A checkpointed block is recomputed without the dispatch mode it first ran under, so its gradient
belongs to another function.
"""

import sys

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint


class MeanNoise(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        return out.fill_(0.5) if func is torch.ops.aten.rand.default else out


torch.manual_seed(0)
layer, x = torch.nn.Linear(6, 6), torch.randn(8, 6)


def block(x):
    return layer(x) * torch.rand(x.shape)


def gradient(run):
    layer.zero_grad()
    with MeanNoise():
        out = run(x)
    out.square().mean().backward()
    return layer.weight.grad


got = gradient(lambda x: checkpoint(block, x, use_reentrant=False))

if "--truth" in sys.argv:
    print("SOUND" if torch.allclose(got, gradient(block), atol=1e-6) else "FAULT")
else:
    print(got.norm().item())
