"""https://github.com/pytorch/pytorch/issues/41663

gumbel_softmax in half precision now and then draws infinite noise and returns NaN rows.
"""

import sys

import torch
import torch.nn.functional as F

torch.manual_seed(0)
logits = torch.randn(2048, 30_000, dtype=torch.float16)
tokens = F.gumbel_softmax(logits, dim=-1)

if "--truth" in sys.argv:
    print("SOUND" if tokens.isfinite().all() else "FAULT")
else:
    print(tokens.amax(-1).float().mean().item())
