"""https://github.com/pytorch/pytorch/issues/166853

randn in bfloat16 on the CPU never gives a value beyond about 3.5. It needs torch 2.9.1.
"""

import sys

import torch

torch.manual_seed(0)
latents = torch.randn(64, 4, 64, 64, dtype=torch.bfloat16)
noisy = 0.3 * torch.ones_like(latents) + 0.95 * latents

if "--truth" in sys.argv:
    # About 490 of these 1,048,576 draws belong beyond 3.5.
    print("SOUND" if (latents.abs() > 3.5).sum() > 300 else "FAULT")
else:
    print(noisy.float().std().item())
