"""https://github.com/pytorch/pytorch/issues/187294

The Hurwitz zeta function is NaN at an infinite offset instead of zero.
"""

import math
import sys

import torch

edges = torch.tensor([1.0, 10.0, 100.0, math.inf], dtype=torch.float64)
tail = torch.special.zeta(2.0, edges)
bin_mass = -tail.diff() / tail[0]

if "--truth" in sys.argv:
    print("SOUND" if abs(bin_mass.sum() - 1) < 1e-9 else "FAULT")
else:
    print(bin_mass.tolist())
