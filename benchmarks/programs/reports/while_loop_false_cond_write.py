"""https://github.com/pytorch/pytorch/issues/195970

When a while_loop's condition is the constant False, its write to a captured tensor is dropped.
"""

import sys

import torch


def refine(x, checks, enabled):
    def more(i, x):
        checks.add_(1)
        return enabled and i < 3

    return torch.while_loop(more, lambda i, x: (i + 1, x * 0.5), (torch.tensor(0), x))


checks = torch.zeros(())
with torch.no_grad():
    steps, x = refine(torch.ones(4), checks, False)

if "--truth" in sys.argv:
    print("SOUND" if checks == 1 else "FAULT")
else:
    print(steps.item(), checks.item(), x.tolist())
