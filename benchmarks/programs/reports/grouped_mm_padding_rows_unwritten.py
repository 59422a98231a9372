"""https://github.com/pytorch/pytorch/issues/154557

The rows of a grouped product past the last offset are never written, and scatter_add sums them.
"""

import sys

import torch

torch.manual_seed(0)
tokens = torch.randn(24, 16).bfloat16()
experts = torch.randn(2, 16, 16).bfloat16()


def mix(sizes):
    filled = sum(sizes)
    source = torch.zeros(64, 16, dtype=torch.long)
    source[:filled] = torch.arange(filled)[:, None] % 24
    routed = tokens.gather(0, source)
    routed[filled:] = 0
    out = torch._grouped_mm(routed, experts, torch.tensor(sizes).cumsum(0).int())
    return torch.zeros_like(tokens).scatter_add(0, source, out)


loads = [[32, 32], [16, 32], [32, 32], [16, 16]] * 3
first_token = torch.stack([mix(sizes)[0] for sizes in loads]).float()

if "--truth" in sys.argv:
    each = tokens[0].float() @ experts.float()
    right = torch.stack([sum(each[int(i >= a)] for i in range(0, a + b, 24)) for a, b in loads])
    print("SOUND" if torch.allclose(first_token, right, atol=0.3) else "FAULT")
else:
    print(first_token.norm(dim=1).tolist())
