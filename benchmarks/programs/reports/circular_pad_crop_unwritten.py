"""https://github.com/pytorch/pytorch/issues/176254

Circular padding that crops one side and wraps the other leaves part of its output unwritten.
"""

import sys

import torch
import torch.nn.functional as F

torch.manual_seed(0)
field = torch.rand(4, 2, 1, 2, 2, dtype=torch.float64) + 3
shifted = F.pad(field, [2, 0, -1, 2, 0, 0], mode="circular")

if "--truth" in sys.argv:
    # Whatever the convention, every output element is a copy of an input element.
    print("SOUND" if torch.isin(shifted, field).all() else "FAULT")
else:
    print(shifted.mean().item())
