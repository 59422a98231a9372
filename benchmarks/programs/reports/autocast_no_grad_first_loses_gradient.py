"""https://github.com/pytorch/pytorch/issues/112583

A no_grad pass earlier in the same autocast region caches detached weights, and the training pass
gives them no gradient. It needs torch 2.9.1.
"""

import sys

import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8))
x = torch.randn(16, 8)
noisy = x + 0.3 * torch.randn(16, 8)


def gradient(**options):
    model.zero_grad()
    with torch.autocast("cpu", dtype=torch.bfloat16, **options):
        with torch.no_grad():
            target = model(x)
        loss = (model(noisy) - target).float().square().mean()
    loss.backward()
    return torch.cat(
        [(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in model.parameters()]
    )


got = gradient()

if "--truth" in sys.argv:
    print("SOUND" if torch.allclose(got, gradient(cache_enabled=False), atol=1e-4) else "FAULT")
else:
    print(got.norm().item())
