"""https://github.com/pytorch/pytorch/issues/155588

trunc_normal_ with a small std puts some weights at the bound, a hundred deviations out. It needs
torch 2.9.1.
"""

import sys

import torch

torch.manual_seed(0)
layer = torch.nn.Linear(512, 256, dtype=torch.bfloat16)
torch.nn.init.trunc_normal_(layer.weight, std=0.02)
out = layer(torch.randn(4, 512, dtype=torch.bfloat16))

if "--truth" in sys.argv:
    print("SOUND" if layer.weight.abs().max() < 0.2 else "FAULT")
else:
    print(out.float().std().item())
