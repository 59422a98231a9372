"""https://github.com/pytorch/pytorch/issues/192291

The Bessel function i0 is infinite at 713, where its value still fits in float64.
"""

import sys

import torch

concentration = torch.tensor([5.0, 80.0, 700.0, 713.0], dtype=torch.float64)
log_normalizer = torch.i0(concentration).log()

if "--truth" in sys.argv:
    sound = torch.allclose(log_normalizer, torch.special.i0e(concentration).log() + concentration)
    print("SOUND" if sound else "FAULT")
else:
    print(log_normalizer.tolist())
