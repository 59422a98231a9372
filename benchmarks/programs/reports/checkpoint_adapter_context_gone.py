"""https://github.com/adapter-hub/adapters/pull/759

The adapter chosen by a forward context is no longer active when a checkpointed block is
recomputed, so the gradient is another function's.
"""

import contextlib
import sys

import torch
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)
base, x = torch.nn.Linear(6, 6), torch.randn(8, 6)
adapters = {"default": torch.nn.Linear(6, 6), "task": torch.nn.Linear(6, 6)}
active = ["default"]


@contextlib.contextmanager
def using(name):
    active.append(name)
    yield
    active.pop()


def block(x):
    h = base(x).tanh()
    return (h + adapters[active[-1]](h)).tanh()


def gradient(run):
    base.zero_grad()
    with using("task"):
        loss = run(x).square().mean()
    loss.backward()
    return base.weight.grad


got = gradient(lambda x: checkpoint(block, x, use_reentrant=False))

if "--truth" in sys.argv:
    print("SOUND" if torch.allclose(got, gradient(block), atol=1e-6) else "FAULT")
else:
    print(got.norm().item())
