"""https://github.com/pytorch/pytorch/issues/102811

An infinite Poisson rate gives a finite count that no such rate can give, here a negative one.
"""

import sys

import torch

torch.manual_seed(0)
log_rate = torch.tensor([0.5, 2.0, 6.0, 95.0])
counts = torch.poisson(log_rate.exp())

if "--truth" in sys.argv:
    print("SOUND" if not counts[-1] <= 0 else "FAULT")
else:
    print(counts.tolist())
