"""https://github.com/pytorch/pytorch/issues/96136

Recomputation under checkpoint updates BatchNorm's running statistics a second time.
"""

import sys

import torch
from torch.utils.checkpoint import checkpoint


def train(run):
    torch.manual_seed(0)
    block = torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.BatchNorm1d(6), torch.nn.Tanh())
    optimizer = torch.optim.SGD(block.parameters(), lr=0.05)
    for _ in range(3):
        optimizer.zero_grad()
        loss = run(block, 2 + torch.randn(16, 6)).square().mean()
        loss.backward()
        optimizer.step()
    with torch.no_grad():
        return block.eval()(2 + torch.randn(4, 6))


predictions = train(lambda block, x: checkpoint(block, x, use_reentrant=False))

if "--truth" in sys.argv:
    print(
        "SOUND"
        if torch.allclose(predictions, train(lambda block, x: block(x)), atol=1e-4)
        else "FAULT"
    )
else:
    print(predictions.mean().item())
