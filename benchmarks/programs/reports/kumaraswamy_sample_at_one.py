"""https://github.com/pytorch/pytorch/issues/95548

Kumaraswamy with small concentrations draws exactly 1, outside its open support, where its own
log_prob is not finite.
"""

import sys

import torch

torch.manual_seed(0)
gate = torch.distributions.Kumaraswamy(torch.tensor(0.2), torch.tensor(0.2))
gates = gate.sample((20_000,))
kept = (gates * torch.randn(20_000)).square().mean()

if "--truth" in sys.argv:
    print(
        "SOUND"
        if (gates < 1).all() and gate.log_prob(gates[gates > 0.5]).isfinite().all()
        else "FAULT"
    )
else:
    print(kept.item())
