"""https://github.com/pytorch/pytorch/issues/192407

exp2's gradient is infinite at 1024 although it fits in float64.
"""

import sys

import torch

bits = torch.tensor([10.0, 512.0, 1024.0], dtype=torch.float64, requires_grad=True)
torch.exp2(bits).sum().backward()

if "--truth" in sys.argv:
    print("SOUND" if bits.grad.isfinite().all() else "FAULT")
else:
    print(bits.grad.tolist())
