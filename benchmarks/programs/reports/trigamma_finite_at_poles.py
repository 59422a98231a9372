"""https://github.com/pytorch/pytorch/issues/55357

The trigamma function is finite at its poles on the negative integers.
"""

import sys

import torch

grid = torch.linspace(-3, 2, 11, dtype=torch.float64)
curve = torch.polygamma(1, grid)

if "--truth" in sys.argv:
    print("SOUND" if curve[[0, 2, 4]].isinf().all() else "FAULT")
else:
    print(curve.tolist())
