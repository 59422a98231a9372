"""https://github.com/pytorch/pytorch/issues/171249

softplus with a large beta and threshold returns inf for finite inputs whose result is about the
input.
"""

import sys

import torch
import torch.nn.functional as F

gap = torch.tensor([-1.0, 0.001, 0.5, 2.0], dtype=torch.float64)
penalty = F.softplus(gap, beta=1e4, threshold=1e4)

if "--truth" in sys.argv:
    print(
        "SOUND"
        if torch.allclose(penalty, torch.logaddexp(1e4 * gap, torch.zeros_like(gap)) / 1e4)
        else "FAULT"
    )
else:
    print(penalty.tolist())
