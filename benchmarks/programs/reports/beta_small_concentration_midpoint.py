"""https://github.com/pytorch/pytorch/issues/136532

Beta with tiny equal concentrations puts about a quarter of its samples at 0.5, where it has next
to no mass.
"""

import sys

import torch

torch.manual_seed(0)
images = torch.randn(4096, 8)
mix = torch.distributions.Beta(1e-3, 1e-3).sample((4096, 1))
mixed = mix * images + (1 - mix) * images.roll(1, 0)

if "--truth" in sys.argv:
    # The true mass of (0.4, 0.6) is about 0.0004.
    print("SOUND" if ((mix - 0.5).abs() < 0.1).float().mean() < 0.01 else "FAULT")
else:
    print(mixed.std().item())
