"""https://github.com/pytorch/pytorch/issues/195678

For a confident example cross_entropy drops the true class's gradient and keeps the other's.
"""

import math
import sys

import torch
import torch.nn.functional as F

logits = torch.tensor([[38.0, 0.0], [1.0, 41.0]], dtype=torch.float64, requires_grad=True)
loss = F.cross_entropy(logits, torch.tensor([0, 1]), reduction="sum")
loss.backward()
direction = F.normalize(logits.grad, dim=1, eps=1e-300)

if "--truth" in sys.argv:
    print("SOUND" if math.isclose(logits.grad[0, 0], -math.exp(-38), rel_tol=1e-3) else "FAULT")
else:
    print(direction.tolist())
