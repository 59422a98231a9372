"""https://github.com/pytorch/pytorch/issues/80827

After overlapping pooling, max_unpool's backward gives the gradient to every duplicate index though
only one is written.
"""

import sys

import torch
import torch.nn.functional as F

torch.manual_seed(0)
signal = torch.randn(1, 2, 11, dtype=torch.float64, requires_grad=True)
pooled, where = F.max_pool1d(signal, 3, 2, return_indices=True)
restored = F.max_unpool1d(pooled, where, 3, 2)
restored.square().sum().backward()

if "--truth" in sys.argv:
    print("SOUND" if torch.allclose(signal.grad, 2 * restored.detach()) else "FAULT")
else:
    print(signal.grad.norm().item())
