"""https://github.com/X-GenGroup/Flow-Factory/pull/186

Autocast's cache keeps the policy's weights after the reference weights are copied over them.
"""

import sys

import torch

torch.manual_seed(0)
policy, x = torch.nn.Linear(8, 4, bias=False), torch.randn(16, 8)
reference = torch.randn(4, 8) * 0.2

with torch.autocast("cpu", dtype=torch.bfloat16):
    current = policy(x)
    own = policy.weight.detach().clone()
    policy.weight.data.copy_(reference)
    with torch.no_grad():
        anchor = policy(x)
    policy.weight.data.copy_(own)
    drift = (current - anchor).float().square().mean()

if "--truth" in sys.argv:
    print("SOUND" if torch.allclose(anchor.float(), x @ reference.T, atol=0.05) else "FAULT")
else:
    print(drift.item())
