"""https://github.com/pytorch/pytorch/issues/28390

multinomial with replacement sums its weights in float32, so small weights after a large one are
never drawn.
"""

import sys

import torch

torch.manual_seed(0)
frequency = torch.full((1_000_001,), 2e-8)
frequency[0] = 1.0
negatives = torch.multinomial(frequency, 50_000, replacement=True)

if "--truth" in sys.argv:
    # The tail holds 2% of the mass: about 980 draws.
    print("SOUND" if 800 < (negatives > 0).sum() < 1200 else "FAULT")
else:
    print(negatives.unique().numel())
