"""https://github.com/pytorch/pytorch/issues/7617

A reentrant checkpoint whose input needs no gradient leaves the parameters inside it without one.
"""

import sys

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)
stem, head = torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.ReLU()), torch.nn.Linear(6, 2)
optimizer = torch.optim.SGD([*stem.parameters(), *head.parameters()], lr=0.1)
features = checkpoint(stem, torch.randn(16, 6), use_reentrant=True)
loss = F.cross_entropy(head(features), torch.randint(2, (16,)))
loss.backward()
optimizer.step()

if "--truth" in sys.argv:
    print("SOUND" if stem[0].weight.grad is not None else "FAULT")
else:
    print(loss.item())
