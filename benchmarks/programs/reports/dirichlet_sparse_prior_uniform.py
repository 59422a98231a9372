"""https://github.com/pytorch/pytorch/issues/76030

A Dirichlet with small concentrations often returns the centre of the simplex instead of a corner.
"""

import sys

import torch

torch.manual_seed(0)
topics = torch.randn(3, 16)
mixtures = torch.distributions.Dirichlet(torch.full((3,), 1e-3)).sample((5000,))
documents = mixtures @ topics

if "--truth" in sys.argv:
    print("SOUND" if (mixtures.amax(-1) < 0.4).float().mean() < 0.005 else "FAULT")
else:
    print(documents.std().item())
