"""https://github.com/pytorch/pytorch/issues/71222

lstsq's default CPU driver gives different answers to the same problem from call to call. It needs
torch 2.9.1.
"""

import sys

import torch

torch.manual_seed(0)
design = torch.randn(12, 4, dtype=torch.float64)
design[:, 1] = 0
targets = torch.randn(30, 12, 1, dtype=torch.float64)
fits = []
for y in targets:
    fits.append(torch.linalg.lstsq(design, y).solution)
fits = torch.stack(fits)

if "--truth" in sys.argv:
    print(
        "SOUND" if torch.allclose(fits, torch.linalg.pinv(design) @ targets, atol=1e-6) else "FAULT"
    )
else:
    print((design @ fits - targets).square().mean().item())
