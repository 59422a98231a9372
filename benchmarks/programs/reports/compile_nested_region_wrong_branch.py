"""https://github.com/pytorch/pytorch/issues/192905

A nested compile region reuses a body traced for another layer's setting in an inner region.
"""

import sys

import torch

region = torch.compiler.nested_compile_region


class Block(torch.nn.Module):
    def __init__(self, gated):
        super().__init__()
        self.gated = gated


@region
def activate(block, x):
    return x * x.sigmoid() if block.gated else x.tanh()


@region
def residual(block, x):
    return x + activate(block, x)


def encode(x):
    for block in blocks:
        x = residual(block, x)
    return x


torch.manual_seed(0)
blocks = [Block(depth % 2 == 0) for depth in range(4)]
x = torch.randn(8)
features = torch.compile(encode, backend="aot_eager", fullgraph=True)(x)

if "--truth" in sys.argv:
    print("SOUND" if torch.allclose(features, encode(x), atol=1e-4) else "FAULT")
else:
    print(features.tolist())
