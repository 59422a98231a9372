"""https://github.com/pytorch/pytorch/pull/188762

Without replacement, multinomial returns items of weight zero once the others run out.
"""

import sys

import torch

torch.manual_seed(0)
interest = torch.rand(4, 10)
unseen = torch.arange(10) < torch.tensor([[10], [8], [3], [6]])
weights = interest * unseen
picks = torch.multinomial(weights, 5, replacement=False)

if "--truth" in sys.argv:
    print("SOUND" if weights.gather(1, picks).min() > 0 else "FAULT")
else:
    print(picks.tolist())
